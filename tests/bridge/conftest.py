import pytest

from tests.bridge.agent import MODEL_KEY, Agent, bridged
from tests.bridge.model_double import ModelDouble
from tests.bridge.setups import policies_for
from tests.servers.launch import Shop
from toolcell.service import Settings, Toolcell


@pytest.fixture(scope="session")
def bridge_shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop


@pytest.fixture
def shop(bridge_shop):
    bridge_shop.clear()
    return bridge_shop


@pytest.fixture(scope="session")
def policies(bridge_shop):
    return policies_for(bridge_shop, "wasm")


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    return Settings(store=f"sqlite:///{tmp_path_factory.mktemp('store')}/db", shared_store=True)


@pytest.fixture(scope="session")
async def cell(policies, settings):
    async with Toolcell(policies, settings) as cell:
        yield cell


@pytest.fixture(scope="session")
async def model_server():
    async with ModelDouble(key=MODEL_KEY) as model:
        yield model


@pytest.fixture
def model(model_server):
    model_server.reset()
    yield model_server
    assert not model_server.entries, "the model had replies left"


@pytest.fixture(scope="session")
async def client(cell, model_server):
    async with bridged(cell, model_server.url, retries=0) as client:
        yield client


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def agent(client, stream):
    return Agent(client, stream=stream)
