import pytest

from tests.http.serving import client
from tests.http.stack import shared_stack, stack

__all__ = ["shared_stack", "stack"]


@pytest.fixture
async def http(stack):
    async with client(stack.local) as session:
        yield session


@pytest.fixture
async def guarded(stack):
    async with client(stack.guarded) as session:
        yield session
