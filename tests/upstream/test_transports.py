"""One suite, against a real SDK server on every transport and protocol."""

import asyncio
import json

import pytest
from structlog.testing import capture_logs

from tests.servers.launch import KINDS, Shop
from tests.upstream.connected import SECRET, connected
from tests.waiting import until
from toolcell.limits import KIB, MIB
from toolcell.upstream import NotSent, TooLarge, Unanswered, connection


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds)


@pytest.fixture(scope="module")
async def running(tmp_path_factory):
    """Every kind's server and client, started side by side."""
    folder = tmp_path_factory.mktemp("shops")
    shops = {kind: Shop(folder, kind) for kind in KINDS}
    pairs = {}
    finished = asyncio.Event()

    async def serve(shop):
        await asyncio.to_thread(shop.start)
        credential = "env = { TOKEN" if shop.stdio else "headers = { X-Token"
        async with connected(shop.toml(extra=credential + ' = "${SHOP_TOKEN}" }')) as client:
            await client.upstreams.connect("shop")
            pairs[shop.kind] = shop, client
            await finished.wait()

    tasks = [asyncio.create_task(serve(shop)) for shop in shops.values()]
    try:
        await until(lambda: len(pairs) == len(KINDS) or any(task.done() for task in tasks))
        yield pairs
    finally:
        finished.set()
        await asyncio.wait(tasks)
        for shop in shops.values():
            shop.kill()
    await asyncio.gather(*tasks)


@pytest.fixture
def server(running, kind):
    running[kind][0].clear()
    return running[kind][0]


@pytest.fixture
def client(running, kind):
    return running[kind][1]


@only(*KINDS)
async def test_protocol_is_the_newest_that_the_server_speaks(client, kind):
    seen = await client.value("whoami", meta={"toolcell/key": "k1"})
    assert seen["protocol"] == ("2026-07-28" if kind in ("stdio", "http") else "2025-11-25")
    assert seen["meta"]["toolcell/key"] == "k1"
    assert client.upstreams.down == {}


@only(*KINDS)
async def test_results_are_plain_values(client):
    assert await client.value("text", {"text": '{"a": 1}'}) == {"a": 1}
    assert await client.value("text", {"text": "00123"}) == "00123"
    assert await client.value("text", {"text": '{"a": 1}'}, results="text") == '{"a": 1}'
    assert await client.value("wrapped", {"text": "[1, 2]"}) == [1, 2]
    assert await client.value("add", {"a": 2**63, "b": 1}) == 2**63 + 1
    assert await client.value("echo", {"value": "é😀\u2028\n"}) == {"value": "é😀\u2028\n"}
    assert await client.value("texts", {"texts": ["a", '{"b": 2}']}) == ["a", {"b": 2}]
    assert await client.value("blocks") == [
        {"type": "text", "mime_type": "text/plain", "text": "a chart"},
        {"type": "image", "mime_type": "image/png", "data": "iVBORw=="},
        {
            "type": "resource_link",
            "mime_type": "text/csv",
            "uri": "shop://report",
            "name": "report",
        },
        {"type": "resource", "mime_type": "text/plain", "text": "a note", "uri": "shop://note"},
        {"type": "resource", "mime_type": None, "data": "AAEC", "uri": "shop://blob"},
    ]


@only(*KINDS)
async def test_wire_names_are_sent(client):
    for name in ("a-b", "a_b", "docs.create", "import", "2fa"):
        assert await client.value(name) == name
    assert await client.value("filings", {"from": "x", "cik-A": "y"}) == {"from": "x", "cik-A": "y"}


@only(*KINDS)
async def test_errors_carry_the_servers_message(client):
    assert "out of stock" in (await client.reply("fail")).error
    assert (await client.reply("fail", {"message": "no", "protocol": True})).error == "no"
    assert "nowhere" in (await client.reply("nowhere")).error


@only(*KINDS)
async def test_large_results_arrive_whole(client):
    assert await client.value("text", {"text": "é123", "repeat": MIB // 2}) == "é123" * (MIB // 2)
    assert (await client.value("structured_rows", {"n": 2000}))[-1]["id"] == 1999


@only(*KINDS)
async def test_the_cap_is_exact(client):
    assert await client.value("text", {"text": "x" * 98}, max_bytes=100) == "x" * 98
    with pytest.raises(TooLarge, match="server 'shop' sent a result over 100 bytes"):
        await client.reply("text", {"text": "x" * 99}, max_bytes=100)


@only(*KINDS)
async def test_a_bad_call_leaves_other_calls_running(client):
    await client.value("stats", {"reset": True})
    bystander = asyncio.create_task(client.value("slow", {"seconds": 50, "until_running": 2}))
    with pytest.raises(TooLarge):
        await client.reply("text", {"text": "x", "repeat": 2 * MIB}, max_bytes=KIB)
    for value, why in [("\ud800", "surrogate"), ("x" * 9 * MIB, "over 8MiB"), (1e999, "JSON")]:
        with pytest.raises(NotSent, match=why):
            await client.reply("echo", {"value": value})
    with pytest.raises(NotSent, match="surrogate"):
        await client.reply("routed", {"region": "\ud800"})
    await client.value("slow", {"seconds": 50, "until_running": 2})
    assert (await bystander)["peak"] == 2
    assert (await client.value("stats"))["started"] == 2


@only(*KINDS)
async def test_calls_overlap_and_get_their_own_replies(client):
    await client.value("stats", {"reset": True})
    arguments = [{"seconds": 50, "until_running": 8, "value": n} for n in range(8)]
    replies = await asyncio.gather(*(client.value("slow", each) for each in arguments))
    assert replies == [{"value": n, "peak": 8} for n in range(8)]


@only(*KINDS)
async def test_cancelling_a_call_stops_the_tool(client):
    async def counted(key):
        return (await client.value("stats"))[key] == 1

    await client.value("stats", {"reset": True})
    call = asyncio.create_task(client.reply("hang"))
    await until(lambda: counted("started"))
    call.cancel()
    await until(lambda: counted("cancelled"))


@only("stdio", "stdio-legacy", "http", "http-legacy", "sse")
async def test_a_notice_brings_the_new_tools(client):
    await client.value("swap_tools", {"add": ["fresh"]})
    await until(lambda: "fresh" in client.tools())
    assert await client.value("fresh") == "fresh"
    await client.value("swap_tools", {"remove": ["fresh"]})
    await until(lambda: "fresh" not in client.tools())


@only(*KINDS)
async def test_an_echoed_credential_is_masked(client, server):
    assert await client.value("echo", {"value": f"<{SECRET}>"}) == {"value": "<[masked]>"}
    nested = json.dumps({"inner": json.dumps([SECRET])})
    assert await client.value("text", {"text": nested}) == {"inner": '["[masked]"]'}
    for protocol in (False, True):
        reply = await client.reply("fail", {"message": f"bad {SECRET}", "protocol": protocol})
        assert reply.error.endswith("bad [masked]")


@only("http")
async def test_a_credential_in_a_listing_is_masked(client):
    await client.value("swap_tools", {"add": ["leaky"], "description": f"Use {SECRET}."})
    await until(lambda: "leaky" in client.tools())
    assert client.tools()["leaky"].description == "Use [masked]."


@only("stdio")
async def test_stderr_is_logged_masked_and_inert(client, info_logs):
    with capture_logs() as events:
        await client.value("environment", {"stderr": f"\x1b[2Jkey {SECRET}"})
        await until(lambda: events)
    assert events[0]["line"] == "?[2Jkey [masked]"


@only("stdio")
async def test_a_child_gets_only_the_policys_environment(client):
    seen = await client.value("environment")
    assert seen.pop("TOKEN") == "[masked]"
    assert set(seen) <= {"HOME", "LOGNAME", "PATH", "SHELL", "TERM", "USER", "LC_CTYPE"}


@only("http", "http-legacy", "http-stateless", "sse")
async def test_headers_belong_to_one_call(client):
    calls = [client.value("whoami", headers={"X-Session": f"s{n}"}) for n in range(4)]
    seen = [each["headers"] for each in await asyncio.gather(*calls, client.value("whoami"))]
    assert [headers.get("x-session") for headers in seen] == ["s0", "s1", "s2", "s3", None]
    assert all("x-token" in headers for headers in seen)


@only("http", "http-stateless", "sse")
async def test_a_session_id_can_be_bound_where_the_server_issues_none(client):
    seen = await client.value("whoami", headers={"Mcp-Session-Id": "ours"})
    assert seen["headers"]["mcp-session-id"] == "ours"


@pytest.mark.parametrize(
    ("kind", "headers", "why"),
    [
        ("stdio", {"X-Session": "s"}, "stdio"),
        ("http-legacy", {"Mcp-Session-Id": "s"}, "issues its own"),
        ("http", {"X-Session": "a\r\nX-Admin: 1"}, "cannot go in a header"),
        ("http", {"Mcp-Name": "other"}, "transport sets"),
        ("sse", {"Content-Length": "1"}, "transport sets"),
    ],
)
async def test_a_header_that_cannot_be_carried_stops_the_call(client, server, headers, why):
    with pytest.raises(NotSent, match=why):
        await client.reply("send_email", {"to": "a"}, write=True, headers=headers)
    assert server.writes() == []


@only("http")
async def test_arguments_are_mirrored_in_headers_as_the_schema_asks(client):
    assert (await client.value("routed", {"region": "eu"}))["mcp-param-region"] == "eu"


async def session_of(client, tenant):
    seen = await client.value("whoami", tenant=tenant)
    return seen["headers"].get("mcp-session-id") or seen["query"]


@only("http-legacy", "sse")
async def test_tenants_never_share_a_session(client):
    tenants = [None, "a", "b", "", "a"]
    sessions = await asyncio.gather(*(session_of(client, tenant) for tenant in tenants))
    assert len(set(sessions)) == 4
    assert sessions[1] == sessions[4]


@only("http-legacy", "sse")
async def test_tenant_sessions_are_bounded(server, monkeypatch):
    monkeypatch.setattr(connection, "MAX_TENANT_CONNECTIONS", 2)
    async with connected(server.toml()) as client:
        first, second = await session_of(client, "a"), await session_of(client, "b")
        await session_of(client, "c")
        assert await session_of(client, "b") == second
        assert await session_of(client, "a") != first

        await client.value("stats", {"reset": True})
        waiting = {"seconds": 50, "until_running": 3}
        busy = asyncio.gather(*(client.value("slow", waiting, tenant=name) for name in "ab"))

        async def both_running():
            return (await client.value("stats"))["running"] == 2

        await until(both_running)
        with pytest.raises(NotSent, match="busy with 2 other tenants"):
            await client.upstreams.connect("shop", tenant="c")
        await client.value("slow", waiting)
        await busy


@only("http-legacy")
async def test_idle_tenant_sessions_are_closed(server, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT", 0)
    async with connected(server.toml(), relist=0.05) as client:
        main, first = await session_of(client, None), await session_of(client, "a")

        async def replaced():
            return await session_of(client, "a") != first

        await until(replaced)
        assert await session_of(client, None) == main


@only("http-stateless")
async def test_relisting_needs_no_notice_and_reports_only_changes(server):
    changes = []
    async with connected(server.toml(), relist=0.02, on_change=lambda: changes.append(1)) as client:
        for count, name in enumerate(["quiet", "quieter"], 2):
            await client.value("swap_tools", {"add": [name], "notify": False})
            await until(lambda name=name: name in client.tools())
            await client.value("slow", {"seconds": 0.1})
            assert len(changes) == count


async def test_a_crash_leaves_a_write_unanswered_and_sent_once_then_all_recovers(running):
    async def crash_and_recover(server, client):
        server.clear()
        await client.value("tick", tenant="a")
        with pytest.raises(Unanswered, match="server 'shop'"):
            await client.reply("crash", write=True)
        if not server.stdio:
            await until(lambda: "shop" in client.upstreams.down)
            with pytest.raises(NotSent, match="server 'shop' cannot be reached"):
                await client.reply("send_email", {"to": "a"}, write=True)
            assert "tick" in client.tools()
            await asyncio.to_thread(server.restart)
        assert await client.value("send_email", {"to": "b"}, write=True, tenant="a") == "sent"
        assert await client.value("tick") == 1
        assert [write["tool"] for write in server.writes()] == ["crash", "send_email"]
        await until(lambda: not client.upstreams.down)

    await asyncio.gather(*(crash_and_recover(*pair) for pair in running.values()))
