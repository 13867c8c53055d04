"""Servers that answer HTTP 429 or 503, and say how long to wait."""

import contextlib
from collections import Counter

import pytest
from aiohttp import web

from tests.servers import rogue
from tests.upstream.connected import SECRET, connected
from tests.waiting import until
from toolcell.retry_after import read_retry_after
from toolcell.upstream import NotSent, Unanswered, UpstreamError, connection

NOON = "Sat, 01 Jan 2000 12:00:00 GMT"
each_status = pytest.mark.parametrize("status", [429, 503])


class Limiter:
    """Refuses the next `refuse[method]` requests of each method, and counts all in `seen`."""

    def __init__(self, status=429, wait="0", rpc=False, refuse=()):
        self.status, self.wait, self.rpc = status, wait, rpc
        self.refuse = Counter(refuse)
        self.seen = Counter()

    async def __call__(self, request, tool):
        body = await request.json() if request.method == "POST" else {}
        method = "page" if "cursor" in body.get("params", {}) else body.get("method", "GET")
        self.seen[method] += 1
        if not self.refuse[method]:
            return None
        self.refuse[method] -= 1
        error = {"id": body.get("id"), "error": {"code": -32000, "message": f"slow, {SECRET}"}}
        headers = {"Retry-After": self.wait, "Date": NOON}
        return web.json_response(error if self.rpc else [], status=self.status, headers=headers)


@pytest.fixture(params=["json", "sse"])
def limited(request):
    @contextlib.asynccontextmanager
    async def limited(limiter, **options):
        transport = "sse" if request.param == "sse" else "http"
        async with rogue.intercepting(limiter, request.param) as origin:
            table = rogue.table(url=f"{origin}/mcp", transport=transport)
            async with connected(table + 'headers.Key = "${SHOP_TOKEN}"', **options) as client:
                yield client

    return limited


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("7", 7),
        (" 1.5 ", 1.5),
        ("Sat, 01 Jan 2000 12:01:30 GMT", 90),
        ("Saturday, 01-Jan-00 12:01:30 GMT", 90),
        ("Sat Jan  1 12:01:30 2000", 90),
        ("Sat, 01 Jan 2000 11:00:00 GMT", 0),
        *((text, None) for text in ("", "-1", "nan", "inf", "soon", "٣", "9" * 5000)),
    ],
)
def test_the_header_is_seconds_or_a_date(text, seconds):
    assert read_retry_after({"Retry-After": text, "Date": NOON}) == seconds


def test_a_date_is_read_by_our_clock_if_the_server_gives_none():
    assert read_retry_after({"Retry-After": NOON}) == 0


@each_status
@pytest.mark.parametrize("rpc", [False, True])
async def test_a_read_waits_and_retries_a_few_times(limited, status, rpc):
    async with limited(limiter := Limiter(status, "0.01", rpc)) as client:
        limiter.refuse["tools/call"] = 3
        assert await client.value("ok", retry_for=600) == "ok"
        limiter.refuse["tools/call"] = 100
        with pytest.raises(UpstreamError) as caught:
            await client.reply("ok", retry_for=600)
    assert (caught.value.retry_after, limiter.seen["tools/call"]) == (0.01, 8)
    assert ("slow, [masked]" in str(caught.value)) == rpc


@pytest.mark.parametrize(("status", "outcome"), [(429, NotSent), (503, Unanswered)])
@pytest.mark.parametrize("rpc", [False, True])
async def test_a_write_and_a_read_with_no_time_are_sent_once(limited, status, outcome, rpc):
    limiter = Limiter(status, "Sat, 01 Jan 2000 12:01:30 GMT", rpc, {"tools/call": 100})
    async with limited(limiter) as client:
        for options in ({"write": True, "retry_for": 600}, {"retry_for": 89}, {}):
            with pytest.raises(outcome, match=f"'rogue' .*HTTP {status}.*wait of 90s") as caught:
                await client.reply("ok", **options)
            assert caught.value.retry_after == 90
    assert limiter.seen["tools/call"] == 3


async def test_a_429_with_no_wait_is_not_retried(limited):
    async with limited(Limiter(wait="", refuse={"tools/call": 1})) as client:
        with pytest.raises(NotSent, match=r"HTTP 429$") as caught:
            await client.reply("ok", retry_for=600)
    assert caught.value.retry_after is None


@each_status
@pytest.mark.parametrize(
    "method", ["server/discover", "initialize", "notifications/initialized", "tools/list"]
)
async def test_no_connection_is_tried_while_a_handshakes_wait_lasts(limited, status, method):
    async with limited(limiter := Limiter(status, "500", True, {method: 1}), relist=0.01) as client:
        before = limiter.seen.copy()
        for write in (False, True):
            with pytest.raises(NotSent, match=f"HTTP {status}.*wait of") as caught:
                await client.reply("ok", write=write, retry_for=1)
            assert 400 < caught.value.retry_after <= 500
        assert limiter.seen == before


@pytest.mark.parametrize("method", ["GET", "initialize"])
async def test_a_read_waits_for_a_refused_handshake(limited, method):
    async with limited(Limiter(wait="0.2", refuse={method: 2})) as client:
        assert await client.value("ok", retry_for=600) == "ok"


async def test_a_very_long_wait_delays_reconnecting_only_up_to_a_bound(limited, monkeypatch):
    monkeypatch.setattr(connection, "MAX_RETRY_AFTER", 0.01)
    async with limited(Limiter(wait="86400", refuse={"initialize": 2})) as client:
        await until(lambda: client.upstreams.listings)


def test_background_work_waits_as_asked_and_with_jitter():
    pauses = {connection.pause_after(NotSent(retry_after=7), 2) for _ in range(20)}
    assert len(pauses) > 1
    assert all(8 <= pause <= 9 for pause in pauses)


async def test_tools_stay_usable_while_listing_is_limited(limited):
    async with limited(limiter := Limiter(wait="500"), relist=0.01) as client:
        limiter.refuse["tools/list"] = 1000
        await until(lambda: client.upstreams.down)
        for _ in range(20):
            assert await client.value("ok", write=True) == "ok"
        assert limiter.refuse["tools/list"] == 999
        await client.upstreams.probe("rogue")
        with pytest.raises(Unanswered):
            await client.reply("drop", write=True)
        assert await client.value("ok") == "ok"
        limiter.refuse["ping"] = 1
        with pytest.raises(NotSent):
            await client.upstreams.probe("rogue")


async def test_a_limited_page_is_asked_for_again(limited):
    async with limited(limiter := Limiter(refuse={"page": 2})) as client:
        await client.value("listing", {"tools": [{"name": "a"}, {"name": "b"}], "page_size": 1})
        await client.upstreams.probe("rogue")
        assert list(client.tools()) == ["a", "b"]
    assert limiter.refuse["page"] == 0
