import uuid

import pytest

from tests.databases import fresh_postgres


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)]
)
def lasting_store(request, tmp_path_factory):
    """As `store_url`, for servers that a module's tests share."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('store')}/store.db"
    else:
        with fresh_postgres() as url:
            yield url


@pytest.fixture
def session():
    """A label that tells this test's runs from the others in a shared store."""
    return uuid.uuid4().hex
