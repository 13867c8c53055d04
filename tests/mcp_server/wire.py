"""MCP by hand, for what an SDK's client would never send."""

import json

from tests.http.answers import ok

ACCEPT = {"Accept": "application/json, text/event-stream"}
MODERN = "2026-07-28"


def rpc(method, request_id=1, **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


def call(code, request_id=1, **more):
    return rpc("tools/call", request_id, name="execute_python", arguments={"code": code}, **more)


def cancel(request_id):
    return {
        "jsonrpc": "2.0",
        "method": "notifications/cancelled",
        "params": {"requestId": request_id},
    }


def initialize(**capabilities):
    client = {"name": "by hand", "version": "1"}
    return rpc(
        "initialize", protocolVersion="2025-06-18", capabilities=capabilities, clientInfo=client
    )


def post_modern(http, message, headers=None):
    message["params"]["_meta"] = {
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
    }
    routing = {
        "Mcp-Protocol-Version": MODERN,
        "Mcp-Method": message["method"],
        "Mcp-Name": "execute_python",
    }
    return http.post("/mcp", json=message, headers=ACCEPT | routing | (headers or {}))


async def modern(http, message, headers=None):
    return (await ok(post_modern(http, message, headers)))["result"]


async def next_data(response):
    while not (line := await response.content.readline()).startswith(b"data: "):
        assert line, "the stream ended"
    return line.removeprefix(b"data: ").decode().strip()


async def next_message(response):
    return json.loads(await next_data(response))


def text_of(reply):
    return reply["result"]["content"][0]["text"].strip()
