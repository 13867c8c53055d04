import contextlib

import pytest

from tests.http.answers import refused
from tests.http.serving import bearer, client, token
from tests.http.stack import HANG
from tests.mcp_server.wire import call, initialize, next_data, next_message, rpc, text_of
from tests.waiting import shop_stats, until
from toolcell.mcp_server import sse

WRITE = "mcp.shop.slow_write(seconds=0)"


@contextlib.asynccontextmanager
async def link(url, grant=None, query=""):
    async with client(url, grant) as http, http.get(f"/sse{query}") as stream:
        address = "/" + await next_data(stream)

        def post(message, other_grant=None, query=""):
            return http.post(address + query, json=message, headers=bearer(other_grant))

        await send(post(initialize()))
        await next_message(stream)
        await send(post({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        yield stream, post


async def send(sent):
    async with sent as response:
        assert response.status == 202, await response.text()


@pytest.mark.parametrize(
    "other",
    [{"subject": "other"}, {"tenant": "other"}, {"mode": "read"}, {"claims": {"region": "us"}}],
    ids=str,
)
async def test_another_grant_cannot_post_into_a_stream(stack, other):
    async with link(stack.guarded, token(policy="shop")) as (stream, post):
        await refused(post(call("print('theirs')"), token(policy="shop", **other)), 404)
        await send(post(call("print('ours')")))
        assert text_of(await next_message(stream)) == "ours"


async def test_an_expired_grant_gets_its_last_answer_and_nothing_more(stack):
    await shop_stats(stack.cell, reset=True)
    joined = "print(mcp.shop.slow(seconds=50, until_running=2)['peak'])"
    async with (
        link(stack.guarded, token(policy="shop", ttl=2)) as (stream, post),
        link(stack.guarded, token(policy="shop", ttl=2)) as (renewed_stream, renewed_post),
    ):
        renewal = token(policy="shop")
        await send(post(call(joined)))
        await send(renewed_post(rpc("ping"), renewal))
        await next_message(renewed_stream)

        async def expired():
            async with renewed_post({"jsonrpc": "2.0", "method": "notifications/x"}) as response:
                return response.status == 401

        await until(expired)
        await refused(post(call("1", 2)), 401)
        await send(renewed_post(call(joined), renewal))
        assert text_of(await next_message(renewed_stream)) == "2"
        assert text_of(await next_message(stream)) == "2"
        assert b"data:" not in await stream.read()


async def test_requests_in_flight_are_bounded_and_end_with_the_stream(stack, monkeypatch):
    async with link(stack.local) as (stream, post):
        monkeypatch.setattr(sse, "MAX_UNANSWERED", 1)
        await send(post(call(HANG)))
        await stack.until_running(1)
        await refused(post(call("1")), 409, "id")
        await refused(post(call("1", 2)), 429)
        stream.close()
        await stack.until_running(0)
        await refused(post(call("1", 3)), 404)


async def test_a_bad_post_leaves_the_stream_working(stack):
    async with link(stack.local) as (stream, post):
        for message in ([], call("\ud800"), {"jsonrpc": "2.0", "id": 1, "error": {}}):
            async with post(message) as response:
                assert response.status == 400
        await send(post(call("print(1)")))
        assert text_of(await next_message(stream)) == "1"


async def test_a_post_cannot_ask_for_other_options_than_its_stream_has(stack):
    async with link(stack.local) as (_, post):
        for query in ("mode=dry_run", "dry_run=1", "session=a", "policy=other", "budget=2KB"):
            await refused(post(call(WRITE), query=f"&{query}"), 400, query.partition("=")[0])
    assert stack.written() == []


async def test_neither_a_renewed_grant_nor_a_post_widens_a_streams_mode(stack):
    first = token(policy="shop", ttl=300)
    async with link(stack.guarded, first, "?mode=dry_run") as (stream, post):
        await send(post(call(WRITE), token(policy="shop", ttl=600), "&mode=write"))
        assert "planned, not sent" in text_of(await next_message(stream))
    assert stack.written() == []
