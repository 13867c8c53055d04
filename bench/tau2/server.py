"""The retail MCP server: streamable HTTP at /mcp, SSE at /sse, and each session's state."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from mcp.server.sse import SseServerTransport
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from bench.tau2 import tools
from bench.tau2.data import Reply
from bench.tau2.database import Rejected, Shop
from bench.tau2.hosting import mcp_server
from toolcell.policy import Policy, parse_policy

SESSION_HEADER = "X-Retail-Session"
TRANSPORTS = {"http": "/mcp", "sse": "/sse"}
POLICY = Path(__file__).with_name("retail.toml")


def create_app(shop: Shop) -> Starlette:
    def answer(name: str, arguments: dict[str, Any], headers: Mapping[str, str]) -> Reply:
        if not (session := headers.get(SESSION_HEADER)):
            return Reply(name, error=f"No {SESSION_HEADER} header: give the run a session")
        try:
            return tools.call(shop.open(session), name, arguments)
        except Rejected as error:
            return Reply(name, error=str(error))

    async def state(request: Request) -> Response:
        session = request.path_params["session"]
        if session not in shop.sessions:
            return Response("No such session", 404)
        changes = msgspec.json.encode(shop.changes(session))
        if request.method == "DELETE":
            shop.end(session)
        return Response(changes, media_type="application/json")

    server = mcp_server("retail", tools.specs(), answer)
    events = SseServerTransport("/messages/")

    class Stream:
        async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
            async with events.connect_sse(scope, receive, send) as pipes:
                await server.run(*pipes, server.create_initialization_options())

    app = server.streamable_http_app(json_response=True)
    app.router.routes += [
        Route("/sse", Stream(), methods=["GET"]),
        Mount("/messages/", app=events.handle_post_message),
        Route("/sessions/{session:path}", state, methods=["GET", "DELETE"]),
    ]
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return app


def retail_policy(url: str, transport: str = "http", engine: str = "wasm") -> Policy:
    """`retail.toml`, for a server at `url`."""
    document = tomllib.loads(POLICY.read_text(encoding="utf-8")) | {"engine": engine}
    document["servers"]["retail"] |= {"url": url + TRANSPORTS[transport], "transport": transport}
    return parse_policy(tomli_w.dumps(document), name="retail")
