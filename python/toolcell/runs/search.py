"""Searches run on one thread of their own, so that they delay neither the loop nor other work."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import structlog

from toolcell.catalog import Catalog
from toolcell.catalog.embedding import load_model
from toolcell.catalog.search import embed_in_steps
from toolcell.contract import Refused
from toolcell.policy import Policy, PolicyError

T = TypeVar("T")

_thread = ThreadPoolExecutor(1, "toolcell-search")
# All who search a catalog advance the same steps. Only that thread runs them.
_steps: WeakKeyDictionary[Catalog, Iterator[bool]] = WeakKeyDictionary()


async def _on_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_thread, work)


async def _embed(catalog: Catalog) -> None:
    """Other searches run between the steps, and a cancelled caller leaves no work behind."""
    if catalog.policy.search == "semantic":
        steps = _steps.setdefault(catalog, embed_in_steps(catalog.tools, catalog.policy))
        while await _on_thread(lambda: next(steps, False)):
            pass


async def load_models(policies: Iterable[Policy]) -> None:
    """Raises PolicyError."""
    for policy in policies:
        if policy.search == "semantic":
            await _on_thread(partial(load_model, policy))


async def embed_ahead(catalogs: Iterable[Catalog]) -> None:
    """Do now what the first search of each catalog would have to wait for."""
    for catalog in catalogs:
        await _embed(catalog)


async def run_search(catalog: Catalog, search: Callable[[], T]) -> T:
    """The result of `search`, a function that searches `catalog`. Raises Refused."""
    try:
        await _embed(catalog)
        return await _on_thread(search)
    except PolicyError as error:
        structlog.get_logger("toolcell").error("search_failed", error=str(error))
        raise Refused(503, "the search model does not load; the service's log says why") from None
