"""What a list of tools may say besides the tools' names and schemas."""

import asyncio
import contextlib
import subprocess
import sys

import msgspec
import pytest
from aiohttp import web
from structlog.testing import capture_logs

from tests.servers import rogue
from tests.upstream.connected import connected
from tests.waiting import until
from toolcell.contract import TASK_ONLY, ToolSpec
from toolcell.policy import parse_policy
from toolcell.policy.check import check
from toolcell.policy.lock import fingerprint
from toolcell.service import Settings, Toolcell
from toolcell.upstream import listing as listing_module


def page(*names, **fields):
    return {"result": {"tools": [{"name": name} for name in names], **fields}}


@contextlib.asynccontextmanager
async def listing(reply):
    """The table of a server that answers `tools/list` with `reply(cursor)`, or with that status."""

    async def answer(request, tool):
        body = await request.json() if request.method == "POST" else {}
        if body.get("method") != "tools/list":
            return None
        given = reply(body["params"].get("cursor"))
        if isinstance(given, int):
            return web.Response(status=given)
        return web.json_response({"id": body["id"], **given})

    async with rogue.intercepting(answer) as origin:
        yield rogue.table(url=f"{origin}/mcp")


async def test_a_tool_that_runs_only_as_a_task_is_withheld_with_a_reason(tmp_path):
    kinds = {"must": {"taskSupport": "required"}, "may": {"taskSupport": "optional"}, "odd": 7}
    tools = [{"name": name, "execution": execution} for name, execution in kinds.items()]
    async with listing(lambda cursor: {"result": {"tools": tools}}) as table:
        policy = parse_policy("version = 1\n" + table)
        with capture_logs() as logs:
            async with Toolcell(policy, Settings(store=f"sqlite:///{tmp_path}/runs.db")) as cell:
                assert (await cell.execute("[may(), odd()]")).result == ["ok", "ok"]
                assert TASK_ONLY in (await cell.execute("mcp.rogue.must()")).error.message
        async with connected(table) as client:
            listings = client.upstreams.listings
        init = [sys.executable, "-m", "toolcell", "init", policy.servers["rogue"].url, "-o", "-"]
        drafted = await asyncio.to_thread(subprocess.run, init, capture_output=True, text=True)
    assert [log["tool"] for log in logs if log["event"] == "tool_withheld"] == ["must"]
    assert f".must is withheld: {TASK_ONLY}" in drafted.stderr
    assert TASK_ONLY in str(check(policy, listings).warnings)
    must, may, _ = listings["rogue"]
    assert fingerprint(must) == fingerprint(ToolSpec(name="must"))
    assert b"task" not in msgspec.json.encode(may)


@pytest.mark.parametrize(
    ("following", "names"),
    [
        (page("c"), "abc"),
        (page("c", nextCursor=""), "abc"),
        (page(nextCursor="3"), "abd"),
        (page("a", nextCursor="2"), "ab"),
        (page("a", nextCursor="signed anew"), "ab"),
        ({"result": {"tools": [{"name": "a", "description": "changed"}]}}, "ab"),
        (page(nextCursor=""), "ab"),
        ({"error": {"code": -32602, "message": "Invalid cursor"}}, "ab"),
        (400, "ab"),
        (500, "ab"),
    ],
)
async def test_an_empty_cursor_is_followed_unless_it_meant_the_end(following, names):
    pages = {None: page("a", nextCursor="2"), "2": page("b", nextCursor=""), "3": page("d")}
    async with listing((pages | {"": following}).get) as table, connected(table) as client:
        assert ("".join(client.tools()), client.upstreams.down) == (names, {})


@pytest.mark.parametrize("status", [429, 502])
async def test_a_page_that_could_not_be_fetched_is_not_taken_for_the_end(status):
    pages = {None: page("a", nextCursor=""), "": status}
    async with listing(pages.get) as table, connected(table) as client:
        assert client.upstreams.listings == {}
        assert str(status) in client.upstreams.down["rogue"]


async def test_a_list_is_not_fetched_again_while_it_is_fresh(monkeypatch):
    monkeypatch.setattr(listing_module, "MAX_FRESH", 600)
    fresh, stale = [], []

    def counting(seen):
        return lambda cursor: seen.append(cursor) or page("a", ttlMs=600_000 * (seen is fresh))

    async with (
        listing(counting(fresh)) as one,
        listing(counting(stale)) as other,
        connected(one, relist=0.01),
        connected(other, relist=0.01),
    ):
        await until(lambda: len(stale) > 30)
    # Once to connect, and once when the subscription to changes is refused.
    assert len(fresh) <= 2


@pytest.mark.parametrize(
    ("ttl", "bound"),
    [(10**400, 0.01), (0, 600), (-(10**400), 600), ("soon", 600), (None, 600)],
    ids=["long", "zero", "negative", "text", "null"],
)
async def test_a_list_is_as_fresh_as_its_least_fresh_page_up_to_a_bound(ttl, bound, monkeypatch):
    monkeypatch.setattr(listing_module, "MAX_FRESH", bound)
    pages = {None: page("a", ttlMs=ttl, nextCursor="2"), "2": page("b", ttlMs=600_000)}
    seen = []
    async with (
        listing(lambda cursor: seen.append(cursor) or pages[cursor]) as table,
        connected(table, relist=0.01),
    ):
        await until(lambda: len(seen) > 10)
