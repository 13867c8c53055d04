import pytest

from bench.tau2.data import Data
from bench.tau2.database import Shop
from tests.bench import sample


@pytest.fixture
def data(tmp_path):
    return sample.write(tmp_path / "retail")


@pytest.fixture
def retail(data):
    retail = Shop(Data(data).tables(), max_sessions=2)
    yield retail
    for session in list(retail.sessions):
        retail.end(session)
