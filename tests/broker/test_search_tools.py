import asyncio
import threading

import pytest

from tests.catalog.build import catalog, spec
from tests.http.answers import ok
from tests.http.serving import client, serving
from tests.search_model import SEMANTIC, damaged_model, default_model
from toolcell import Request
from toolcell.catalog.embedding import EmbeddingModel
from toolcell.contract import Refused
from toolcell.runs.search import run_search


def search(tools, query):
    return run_search(tools, lambda: tools.search(query, 1))


async def test_a_model_that_does_not_load_is_refused_without_its_path(tmp_path):
    damaged_model(tmp_path / "mine")
    tools = catalog(spec("get"), top=f'{SEMANTIC}search_model = "{tmp_path}/mine"')
    for _ in range(2):
        with pytest.raises(Refused, match="the search model does not load") as raised:
            await search(tools, "get")
        assert str(tmp_path) not in str(raised.value)


@pytest.fixture
def threads(monkeypatch):
    """Those on which the default model has embedded a text."""
    default_model()
    threads, vector = set(), EmbeddingModel._vector

    def watched(model, text):
        threads.add(threading.current_thread())
        return vector(model, text)

    monkeypatch.setattr(EmbeddingModel, "_vector", watched)
    return threads


@pytest.mark.search
async def test_get_tools_searches_by_meaning_off_the_event_loop(make_cell, shop, threads):
    cell = await make_cell(SEMANTIC + shop.toml(), engines_ready=False)
    async with serving(cell) as url, client(url) as http:
        assert (await ok(http.get("/tools?query=sum of 2 and 3"))).startswith("mcp.shop.add(")
        listed = await ok(http.get("/tools?query=sum of 2 and 3&format=json&limit=1"))
    assert [tool["name"] for tool in listed["tools"]] == ["add"]
    assert threads and threading.current_thread() not in threads


@pytest.mark.search
async def test_a_script_searches_by_meaning_off_the_event_loop(make_cell, shop, engine, threads):
    cell = await make_cell(SEMANTIC + shop.toml())
    result = await cell.execute(Request(code="search_tools('sum of 2 and 3')", engine=engine))
    assert result.result.startswith("mcp.shop.add(")
    assert threads and threading.current_thread() not in threads


@pytest.mark.search
async def test_a_large_new_catalog_does_not_hold_up_other_searches():
    default_model()
    large = catalog(*(spec(f"unseen_{number}") for number in range(3000)), top=SEMANTIC)
    slow = asyncio.create_task(search(large, "unseen"))
    await asyncio.sleep(0)
    assert await search(catalog(spec("get"), top=SEMANTIC), "get") == "mcp.s.get()"
    assert slow.cancel()
