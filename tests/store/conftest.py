from contextlib import AsyncExitStack

import pytest

from tests.databases import postgres_url, store_url  # noqa: F401
from toolcell.store import Store


@pytest.fixture
async def replica(store_url):  # noqa: F811
    """Opens one more Store on the test's database."""
    async with AsyncExitStack() as stack:
        yield lambda **settings: stack.enter_async_context(Store(store_url, **settings))


@pytest.fixture
async def store(replica):
    return await replica()


@pytest.fixture
async def stores(replica):
    return [await replica() for _ in range(3)]
