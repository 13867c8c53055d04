"""What a list of tools may say besides the tools' names and schemas."""

import asyncio
import contextlib
import subprocess
import sys

import msgspec
from aiohttp import web
from structlog.testing import capture_logs

from tests.servers import rogue
from tests.upstream.connected import connected
from toolcell.contract import TASK_ONLY, ToolSpec
from toolcell.policy import parse_policy
from toolcell.policy.check import check
from toolcell.policy.lock import fingerprint
from toolcell.service import Settings, Toolcell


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
