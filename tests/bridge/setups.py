"""The tests' policies, and a service on each engine and each store.

A module whose tests keep state between requests imports these fixtures in place of the shared ones.
"""

import contextlib
from types import SimpleNamespace

import pytest

from tests.bridge.agent import bridged
from toolcell.policy import parse_policy
from toolcell.service import Settings, Toolcell

__all__ = ["_service", "_shared", "cell", "client", "policies", "settings"]

RULES = """
[servers.shop.tools.send_email]
approval = false

[servers.shop.tools.slow_write]
approval = false

[client]
script = ["get_*", "lookup", "publish"]
direct = ["transfer", "final_answer"]

[[flows]]
from = "shop.get_order"
to = "client.publish"
action = "deny"

[limits]
tool_calls = 10
"""


def policies_for(shop, engine):
    head = f'version = 1\nengine = "{engine}"\n'
    table = shop.toml(
        read=["add", "get_order", "rows", "slow"], write=["refund", "send_email", "slow_write"]
    )
    return {
        "shop": parse_policy(f"{head}{table}{RULES}", name="shop"),
        "bare": parse_policy(head, name="bare"),
    }


@pytest.fixture
def policies(bridge_shop, engine):
    return policies_for(bridge_shop, engine)


@pytest.fixture(scope="session")
async def _shared():
    async with contextlib.AsyncExitStack() as stack:
        yield stack, {}


@pytest.fixture
async def _service(_shared, policies, engine, store_url, model_server):
    """On SQLite, an engine's tests share the first one's service. A schema ends with its test."""
    async with contextlib.AsyncExitStack() as own:
        stack, services = _shared if store_url.startswith("sqlite") else (own, {})
        if engine not in services:
            settings = Settings(store=store_url, shared_store=True)
            cell = await stack.enter_async_context(Toolcell(policies, settings))
            client = await stack.enter_async_context(bridged(cell, model_server.url, retries=0))
            services[engine] = SimpleNamespace(settings=settings, cell=cell, client=client)
        yield services[engine]


@pytest.fixture
def settings(_service):
    return _service.settings


@pytest.fixture
def cell(_service):
    return _service.cell


@pytest.fixture
def client(_service):
    return _service.client
