"""Servers that break the protocol, or our patience."""

import asyncio
import json
import os
import sys
import tracemalloc

import psutil
import pytest
from aiohttp import web

from tests.servers import rogue
from tests.servers.launch import free_port
from tests.servers.rogue import intercepting
from tests.upstream.connected import SECRET, connected
from tests.waiting import until
from toolcell.limits import KIB, MIB
from toolcell.upstream import (
    NotSent,
    TooLarge,
    Unanswered,
    handshake,
    messages,
    upstreams,
)

# The Python SDK puts a reply's id first, and the TypeScript SDK last.
ID_FIRST = ('{"jsonrpc":"2.0","id":$ID,"result":', "}")
ID_LAST = ('{"result":', ',"jsonrpc":"2.0","id":$ID}')
either_end = pytest.mark.parametrize("ends", [ID_FIRST, ID_LAST], ids=["id-first", "id-last"])


def reply(*pieces, ends=ID_FIRST):
    parts = [ends[0], '{"structuredContent":', *pieces, "}", ends[1]]
    return [[part, 1] if isinstance(part, str) else part for part in parts]


def say(*frames):
    return "say", {"frames": frames}


@pytest.fixture(params=rogue.KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def client(kind):
    async with rogue.serving(kind) as table, connected(table) as client:
        yield client
        assert await client.value("ok") == "ok"


@either_end
async def test_a_huge_reply_is_refused_without_being_held(client, ends):
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="rogue"):
            await client.reply(*say(reply('"', ["x", 24 * MIB], '"', ends=ends)), max_bytes=KIB)
        assert await client.value("ok") == "ok"
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@either_end
async def test_a_reply_with_no_end_in_sight_is_given_up(client, ends, monkeypatch):
    monkeypatch.setattr(messages, "MAX_SKIPPED", MIB)
    with pytest.raises((TooLarge, Unanswered), match=r"result over|no end|named no request"):
        await client.reply(*say(reply('"', ["x", 8 * MIB], ends=(ends[0], ""))), max_bytes=KIB)


@either_end
async def test_malformed_and_deep_replies_fail_their_own_call(client, ends):
    for pieces, why in [
        (["{oops"], "malformed"),
        (["NaN"], "malformed"),
        ([["[", 200_000], ["]", 200_000]], "nested too deeply"),
    ]:
        with pytest.raises(Unanswered, match=why):
            await client.reply(*say(reply(*pieces, ends=ends)))
    for result in ("7", "null", '{"content": 7}', '{"content": [7]}'):
        with pytest.raises(Unanswered, match="malformed"):
            await client.reply(*say([[ends[0] + result + ends[1], 1]]))


async def test_a_reply_cut_before_its_id_leaves_no_call_waiting(client):
    with pytest.raises(Unanswered, match="malformed"):
        await client.reply(*say([['{"result":{"content":[', 1]]), write=True)


@either_end
async def test_broken_characters_are_replaced(client, ends):
    text = '"a\xffb\\ud83d \\ud83d\\ude00 \\\\ud83d"'
    assert await client.value(*say(reply(text, ends=ends))) == "a\ufffdb\ufffd 😀 \\ud83d"


@pytest.mark.parametrize("kind", ["stdio", "stream", "sse"])
async def test_stray_and_repeated_messages_are_ignored(client):
    strays = ["log line", "[]", '{"id":999999,"result":{}}', '{"id":"x","result":{}}', '{"id":[]}']
    notice = '{"method":"notifications/message","params":{"data":"'
    frames = [[[stray, 1]] for stray in strays] + [[[notice, 1], ["x", MIB], ['"}}', 1]]]
    assert await client.value(*say(*frames, reply("1"), reply("2"))) == 1


@pytest.mark.parametrize("kind", ["stdio", "stream", "sse"])
async def test_a_ping_is_answered_and_other_requests_are_refused(client):
    asks = ['{"id":$ID,"method":"ping"}', '{"id":"s","method":"sampling/createMessage"}']
    assert await client.value(*say(*([[ask, 1]] for ask in asks), reply("1"))) == 1

    async def both():
        return len(await client.value("heard")) == 2

    await until(both)
    heard = {answer["id"] == "s": answer for answer in await client.value("heard")}
    assert (heard[False]["result"], heard[True]["error"]["code"]) == ({}, -32601)


@pytest.mark.parametrize("kind", ["json", "stream", "sse"])
@pytest.mark.parametrize(("write", "sent"), [(False, 2), (True, 1)])
async def test_only_a_read_is_sent_again_and_only_once(client, write, sent):
    with pytest.raises(Unanswered, match="rogue"):
        await client.reply("drop", write=write)
    assert await client.value("calls") == sent


async def test_a_large_paged_listing_with_broken_tools_keeps_the_rest(kind):
    good = [{"name": f"t{n}", "description": "d" * 3000, "inputSchema": {}} for n in range(300)]
    broken = [
        7,
        {"name": 7},
        {"name": "list", "inputSchema": []},
        {"name": "deep", "inputSchema": {"a": json.loads("[" * 150 + "]" * 150)}},
        {"name": "twice", "description": "a"},
        {"name": "twice", "description": "b"},
    ]
    sloppy = {"name": "sloppy", "description": None, "outputSchema": 7, "annotations": []}
    async with rogue.serving(kind) as table, connected(table, relist=0.05) as client:
        await client.value("listing", {"tools": [*broken, sloppy, *good], "page_size": 100})
        await until(lambda: "t299" in client.tools())
        assert list(client.tools()) == ["sloppy", *(tool["name"] for tool in good)]


@pytest.mark.parametrize("cursor", ["same", "new"])
async def test_endless_paging_is_reported_and_the_known_tools_stay(cursor):
    async with rogue.serving("stdio") as table, connected(table, relist=0.05) as client:
        await client.value("listing", {"cursor": cursor})
        await until(lambda: "never reaches the last page" in client.upstreams.down.get("rogue", ""))
        assert list(client.tools()) == ["ok"]
        await client.value("listing")
        await until(lambda: not client.upstreams.down)


async def test_a_server_that_is_down_fails_only_its_own_calls_and_is_picked_up_later():
    port = free_port()
    late = f'[servers.late]\nurl = "http://127.0.0.1:{port}/mcp"\nread = ["*"]\n'
    async with rogue.serving("json") as table, connected(table + late, relist=0.1) as client:
        servers = client.upstreams
        assert list(servers.listings) == ["rogue"]
        assert servers.down == {"late": "server 'late' cannot be reached: Connection refused"}
        with pytest.raises(NotSent, match="server 'late'"):
            await servers.connect("late")
        assert await client.value("ok") == "ok"
        async with rogue.listening(rogue.application("json"), port):
            await until(lambda: "late" in servers.listings)
            assert servers.down == {}


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["toolcell-no-such-program"], "could not be started.*toolcell-no-such-program"),
        (
            [sys.executable, "-c", "import os; exit('bad key ' + os.environ['KEY'])"],
            r"exited with status 1: bad key \[masked\]",
        ),
    ],
)
async def test_a_command_that_fails_says_why(command, why):
    async with connected(rogue.table(command=command) + 'env.KEY = "${SHOP_TOKEN}"') as client:
        with pytest.raises(NotSent, match=why):
            await client.reply("ok")
        assert SECRET not in client.upstreams.down["rogue"]


async def test_a_silent_server_delays_nothing_for_long_and_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(upstreams, "START_WAIT", 0.01)
    pid = tmp_path / "pid"
    stubborn = f"trap '' TERM; sleep 60 & echo $! > {pid}; wait"
    async with connected(rogue.table(command=["sh", "-c", stubborn])) as client:
        assert "still connecting" in client.upstreams.down["rogue"]
        await until(lambda: pid.exists() and pid.read_text())
        grandchild = psutil.Process(int(pid.read_text()))

    def ended():
        try:
            return grandchild.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(ended)


async def test_a_handshake_has_a_deadline(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.1)
    async with connected(rogue.table(command=["sh", "-c", f"cat > {os.devnull}"])) as client:
        assert "did not finish the handshake" in client.upstreams.down["rogue"]


async def test_a_server_that_hangs_is_replaced(monkeypatch):
    before = set(psutil.Process().children())
    async with rogue.serving("stdio") as table, connected(table, relist=0.05) as client:
        (child,) = (
            each
            for each in set(psutil.Process().children()) - before
            if each.cmdline()[-1:] == [rogue.__file__]
        )
        monkeypatch.setattr(upstreams, "LIST_TIMEOUT", 0.2)
        child.suspend()
        await until(lambda: client.upstreams.down)
        monkeypatch.undo()
        assert await client.value("ok") == "ok"
    assert not child.is_running()


@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        *((status, NotSent) for status in (307, 400, 401, 404, 413, 429)),
        *((status, Unanswered) for status in (200, 202, 303, 408, 500, 502, 503, 504)),
    ],
)
async def test_a_write_is_in_doubt_unless_the_status_refused_it(status, outcome):
    seen = []

    async def answer(request, tool):
        if tool:
            seen.append(tool)
            return web.Response(status=status, text="<html>", headers={"Location": "/mcp"})

    async with (
        intercepting(answer) as origin,
        connected(rogue.table(url=f"{origin}/mcp")) as client,
    ):
        with pytest.raises(outcome):
            await client.reply("ok", write=True)
    assert seen == ["ok"]


async def test_a_refused_listing_does_not_cost_the_session():
    methods, limited = [], []

    async def answer(request, tool):
        methods.append((await request.json()).get("method") if request.content_length else None)
        if limited:
            return web.Response(status=429)

    async with (
        intercepting(answer, "sse") as origin,
        connected(rogue.table(url=f"{origin}/mcp", transport="sse"), relist=0.02) as client,
    ):
        limited.append(True)
        await until(lambda: "429" in client.upstreams.down.get("rogue", ""))
        limited.clear()
        await until(lambda: not client.upstreams.down)
    assert methods.count("initialize") == 1


async def test_redirects_are_followed_only_within_the_origin_and_cookies_are_not_kept():
    elsewhere, cookies = [], []

    async def record(request, tool):
        elsewhere.append(request.path)

    async def redirect(request, tool):
        cookies.extend(request.cookies)
        if target := {"/old": "/mcp", "/away": f"{other}/mcp"}.get(request.path):
            return web.Response(status=307, headers={"Location": target, "Set-Cookie": "a=b"})

    async with intercepting(record) as other, intercepting(redirect) as origin:
        origin = origin.replace("127.0.0.1", "localhost")
        async with connected(rogue.table(url=f"{origin}/old")) as client:
            assert await client.value("ok", write=True) == "ok"
        async with connected(rogue.table(url=f"{origin}/away")) as client:
            assert "another origin" in client.upstreams.down["rogue"]
    assert elsewhere == cookies == []


async def test_an_sse_endpoint_on_another_origin_is_refused():
    async def answer(request, tool):
        event = f"event: endpoint\ndata: http://127.0.0.1:{free_port()}/mcp\n\n"
        return web.Response(text=event, content_type="text/event-stream")

    async with (
        intercepting(answer) as origin,
        connected(rogue.table(url=f"{origin}/mcp", transport="sse")) as client,
    ):
        assert "another origin" in client.upstreams.down["rogue"]


async def test_reads_reuse_a_connection_and_writes_do_not():
    peers = []

    async def answer(request, tool):
        if tool:
            peers.append(request.transport)

    async with (
        intercepting(answer, "stream") as origin,
        connected(rogue.table(url=f"{origin}/mcp")) as client,
    ):
        for write in [False] * 20 + [True] * 3:
            await client.value("ok", write=write)
    assert len(set(peers[:20])) < 10
    assert len(set(peers[20:]) - set(peers[:20])) == 3


async def test_closing_ends_calls_in_flight(kind):
    arrived = asyncio.Event()

    async def never(request, tool):
        if tool:
            arrived.set()
            await asyncio.Event().wait()

    async with intercepting(never, kind) as origin:
        over_http = rogue.table(url=f"{origin}/mcp", transport="sse" if kind == "sse" else "http")
        on_stdio = rogue.table(command=[sys.executable, rogue.__file__])
        async with connected(on_stdio if kind == "stdio" else over_http) as client:
            call = asyncio.create_task(client.reply(*say(), write=True))
            await (client.value("ok") if kind == "stdio" else arrived.wait())
        with pytest.raises(Unanswered):
            await call
        with pytest.raises(NotSent):
            await client.reply("ok")


async def test_a_request_of_several_megabytes_arrives_whole(client):
    assert await client.value(*say(reply('"', "x" * 2 * MIB, '"')), write=True) == "x" * 2 * MIB
