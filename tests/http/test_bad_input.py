import asyncio
import contextlib
import gzip
import io
import json

import pytest

from tests.http.answers import ok, raw, refused
from tests.http.serving import serving
from toolcell.contract import MAX_NESTING, MAX_SCRIPT
from toolcell.web import MAX_BODY

JSON = {"Content-Type": "application/json"}
HEAD = b"POST /execute HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def nested(depth):
    return b'{"code": "1", "inputs": {"a": %b}}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


BAD_BODIES = {
    "empty": (b"", "body"),
    "cut short": (b'{"code": "1"', "body"),
    "not an object": (b"[]", "body"),
    "two documents": (b'{"code": "1"} {}', "body"),
    "nan": (b'{"code": "1", "inputs": {"a": NaN}}', "body"),
    "latin-1": ('{"code": "é"}'.encode("latin-1"), "body"),
    "utf-16": ('{"code": "1"}'.encode("utf-16"), "body"),
    "high surrogate": (rb'{"code": "\ud800"}', "code"),
    "low surrogate": (rb'{"code": "1", "inputs": {"a": ["\udc00"]}}', "inputs"),
    "unknown field": (b'{"code": "1", "timeout": 3}', "timeout"),
    "wrong type": (b'{"code": 1}', "code"),
    "unknown engine": (b'{"code": "1", "engine": "v8"}', "engine"),
    "seed out of range": (b'{"code": "1", "seed": 9223372036854775808}', "seed"),
    "clock with no zone": (b'{"code": "1", "now": "2026-01-01T00:00:00"}', "now"),
    "line break in session": (rb'{"code": "1", "session": "a\r\nb"}', "session"),
    "huge number": (b'{"code": "1", "inputs": {"a": 1e999}}', "inputs"),
    "limit of the wrong type": (b'{"code": "1", "limits": {"timeout": []}}', "limits"),
    "limit above its ceiling": (b'{"code": "1", "limits": {"timeout": "2h"}}', "limits.timeout"),
    "one level too deep": (nested(MAX_NESTING + 1), "inputs"),
    "far too deep": (nested(200_000), "body"),
}


@pytest.mark.parametrize(("body", "field"), BAD_BODIES.values(), ids=BAD_BODIES)
async def test_a_bad_body_is_a_400_that_names_the_field(http, body, field):
    await refused(http.post("/execute", data=body, headers=JSON), 400, field)


@pytest.mark.parametrize("body", [{}, {"code": "1", "skill": "a"}])
async def test_exactly_one_of_code_and_skill(http, body):
    assert "code" in (await refused(http.post("/execute", json=body), 400))["detail"]


async def test_a_refusal_stays_short_whatever_it_quotes(http):
    problem = await refused(http.post("/execute", json={"x" * 500_000: 1}), 400)
    assert len(problem["detail"]) + len(problem["field"]) < 500


@pytest.mark.parametrize(
    "body",
    [
        '{\r\n  "code": "len(\'é😀\')"\r\n}\r\n'.encode("utf-8-sig"),
        json.dumps({"code": "len('é😀')"}).encode(),
        json.dumps({"code": "2 # " + "[{" * 500}).encode(),
        nested(MAX_NESTING).replace(b'"1"', b'"2"'),
    ],
    ids=["saved on windows", "escaped pairs", "brackets in text", "as deep as allowed"],
)
async def test_unusual_but_valid_bodies_run(http, body):
    headers = {"Content-Type": "Application/JSON; charset=utf-8"}
    assert (await ok(http.post("/execute", data=body, headers=headers)))["result"] == 2


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", ""])
async def test_other_content_types_are_refused(http, kind):
    sent = http.post("/execute", data=b'{"code": "1"}', headers={"Content-Type": kind})
    await refused(sent, 415, "Content-Type")


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd", "deflate"])
async def test_compressed_bodies_are_refused_unread(http, coding):
    headers = JSON | {"Content-Encoding": coding}
    sent = http.post("/execute", data=gzip.compress(b'{"code": "1"}'), headers=headers)
    await refused(sent, 415, "Content-Encoding")


async def test_sizes_past_their_limits(http):
    await refused(http.post("/execute", json={"code": "#" * (MAX_SCRIPT + 1)}), 413, "code")
    body = b" " * MAX_BODY + b'{"code": "1"}'
    for chunked in (None, True):
        sent = http.post("/execute", data=io.BytesIO(body), headers=JSON, chunked=chunked)
        await refused(sent, 413, "body")


async def test_a_declared_size_is_refused_before_the_body_comes(stack):
    async with raw(stack.local) as (reader, writer):
        writer.write(HEAD + b"Content-Length: 999999999999\r\n\r\n")
        assert b" 413 " in await reader.readline()


async def test_unknown_routes_and_methods(http):
    await refused(http.get("/nowhere/%ff"), 404)
    assert (await refused(http.get("/execute"), 405))["headers"]["Allow"] == "POST"
    await refused(http.delete("/healthz"), 405)
    for run_id in ("nope", "%00", "ex_" + "0" * 32):
        await refused(http.get(f"/executions/{run_id}"), 404)


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 not http\r\n\r\n",
        HEAD + b"Authorization: Bearer " + b"s3cr3t" * 2000 + b"\r\n\r\n",
        HEAD + b"Content-Length: -1\r\n\r\n",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
        HEAD + b'Idempotency-Key: \xff\r\nContent-Length: 12\r\n\r\n{"code":"1"}',
        HEAD + b"Expect: \xff\r\nContent-Length: 0\r\n\r\n",
        b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"GET /tools?\xff=\xff HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ],
    ids=[
        "not http",
        "long header",
        "negative length",
        "bad chunk",
        "header not utf-8",
        "expectation not utf-8",
        "bad target",
        "query not utf-8",
    ],
)
async def test_broken_http_gets_a_problem_that_quotes_nothing(stack, request_bytes, caplog):
    async with raw(stack.local) as (reader, writer):
        writer.write(request_bytes)
        answer = await reader.readuntil(b"}")
    assert b" 400 " in answer
    assert b"application/problem+json" in answer
    assert "s3cr3t" not in answer.decode() + caplog.text


async def test_a_body_that_breaks_off_midway_is_refused(stack):
    async with serving(stack.cell, read_timeout=0.3) as url, raw(url) as (reader, writer):
        writer.write(HEAD + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n")
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        writer.write(b"1\r\n{\r\nzz\r\n")
        assert (await reader.readline()).split()[1] in (b"400", b"408")


async def trickle(reader, writer):
    """Send a byte at a time until the server answers or hangs up, and return what it said."""
    answer = asyncio.create_task(reader.read(4096))
    while not answer.done():
        writer.write(b"a")
        await asyncio.wait([answer], timeout=0.05)
    with contextlib.suppress(ConnectionError):
        return answer.result()
    return b""


async def test_clients_that_trickle_are_cut_off_but_idle_ones_are_kept(stack):
    probe = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    async with serving(stack.cell, read_timeout=0.3) as url, raw(url) as (idle, idle_writer):
        idle_writer.write(probe)
        await idle.readuntil(b"}")
        async with raw(url) as (reader, writer):
            writer.write(HEAD + b"X-Slow: ")
            assert await trickle(reader, writer) == b""
        async with raw(url) as (reader, writer):
            writer.write(HEAD + b"Content-Length: 100000\r\n\r\n")
            assert b" 408 " in await trickle(reader, writer)
        idle_writer.write(probe)
        assert b" 200 " in await idle.readuntil(b"}")
        idle_writer.write(HEAD + b"X-Slow: ")
        assert await trickle(idle, idle_writer) == b""


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/executions?limit=many", "limit"),
        ("/executions?limit=0", "limit"),
        ("/executions?limit=1&limit=2", "limit"),
        ("/executions?status=done", "status"),
        ("/executions?sinse=1", "sinse"),
        ("/executions?since=2026-01-01T00:00:00", "since"),
        ("/executions?session=%00", "session"),
        ("/tools?format=yaml", "format"),
        ("/tools?budget=lots", "budget"),
        ("/tools?budget=0", "budget"),
        ("/mcp?budget=2MB", "budget"),
        ("/sse?budget=2KB&budget=3KB", "budget"),
        ("/tools?format=pyi&query=a", "query"),
        ("/tools?query=" + "a" * 257, "query"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_bad_query_names_its_key(http, path, field):
    await refused(http.get(path), 400, field)
