"""Calls that a server answers with `input_required`, and only a state to send back."""

import contextlib
import sys

import pytest
from aiohttp import web

from tests.servers import rogue
from tests.upstream.connected import connected
from toolcell.upstream import Unanswered, upstreams

ON_THE_SDK = """
from mcp import types
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("steps")

@server.tool()
def climb(top: int, ctx: Context) -> int | types.InputRequiredResult:
    step = int(ctx.request_state or 0)
    return step if step == top else types.InputRequiredResult(request_state=str(step + 1))

server.run()
"""
DONE = {"resultType": "complete", "structuredContent": 7}


def again(state):
    return {"resultType": "input_required", "requestState": state}


@contextlib.asynccontextmanager
async def answering(*answers, stateless=True):
    """A client, and its calls so far. An answer is a result or a status; the last one repeats."""
    calls = []

    async def answer(request, tool):
        body = await request.json() if request.method == "POST" else {}
        if tool:
            given = answers[min(len(calls), len(answers) - 1)]
            calls.append(body["params"] | {"key": request.headers.get("Key")})
        elif stateless and body.get("method") == "server/discover":
            given = {"supportedVersions": ["2026-07-28"], "capabilities": {}}
            given |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        else:
            return None
        if isinstance(given, int):
            return web.Response(status=given, headers={"Retry-After": "0"})
        return web.json_response({"id": body["id"], "result": given})

    async with (
        rogue.intercepting(answer) as origin,
        connected(rogue.table(url=f"{origin}/mcp")) as client,
    ):
        yield client, calls


async def test_a_call_to_a_server_on_the_sdk_is_continued_to_its_end():
    async with connected(rogue.table(command=[sys.executable, "-c", ON_THE_SDK])) as client:
        assert await client.value("climb", {"top": 2}, write=True) == 2


async def test_each_request_is_the_same_but_for_the_latest_state():
    async with answering(again("é 1"), again(""), DONE) as (client, calls):
        options = {"write": True, "headers": {"Key": "k"}, "meta": {"tenant": "a"}}
        assert await client.value("ok", {"n": 1}, **options) == 7
    assert [call.pop("requestState", None) for call in calls] == [None, "é 1", ""]
    assert calls[0] == calls[1] == calls[2]


@pytest.mark.parametrize("status", [400, 401, 407, 429, 503])
async def test_a_write_that_has_begun_is_in_doubt_after_any_failure(status):
    async with answering(again("s"), status, DONE) as (client, calls):
        with pytest.raises(Unanswered, match=f"HTTP {status}"):
            await client.reply("ok", write=True, retry_for=600)
    assert len(calls) == 2


async def test_a_read_waits_and_goes_on_from_its_state():
    async with answering(again("s"), 429, DONE) as (client, calls):
        assert await client.value("ok", retry_for=600) == 7
    assert [call.get("requestState") for call in calls] == [None, "s", "s"]


async def test_a_call_that_never_finishes_is_given_up(monkeypatch):
    monkeypatch.setattr(upstreams, "MAX_CONTINUATIONS", 2)
    async with answering(again("s")) as (client, calls):
        with pytest.raises(Unanswered, match="not finished the call after 2 requests"):
            await client.reply("ok", write=True)
    assert len(calls) == 3


async def test_a_server_on_an_older_protocol_is_not_sent_the_write_again():
    async with answering(again("s"), DONE, stateless=False) as (client, calls):
        with pytest.raises(Unanswered, match="cannot continue"):
            await client.reply("ok", write=True)
    assert len(calls) == 1


async def test_a_call_that_needs_input_is_not_continued():
    asks = again("s") | {"inputRequests": {"name": {"method": "elicitation/create"}}}
    async with answering(asks, DONE) as (client, calls):
        assert "user input" in (await client.reply("ok")).error
    assert len(calls) == 1
