"""An MCP server with one tool, `execute_python`, on streamable HTTP, legacy SSE and stdio."""

from aiohttp import web

from toolcell.mcp_server.client import OpenStreams
from toolcell.mcp_server.sse import LegacySse
from toolcell.mcp_server.stdio import serve_stdio
from toolcell.mcp_server.streamable import StreamableHttp
from toolcell.mcp_server.tool import ExecutePython
from toolcell.service import Toolcell

__all__ = ["mount", "serve_stdio"]


def mount(app: web.Application, cell: Toolcell) -> None:
    """Add `/mcp`, `/sse` and `/messages` to `app`, whose guard supplies each request's grant."""
    tool = ExecutePython(cell)
    streams = OpenStreams()
    streamable, legacy = StreamableHttp(tool, streams), LegacySse(tool, streams)
    # Several clients add the slash on their own.
    for path in ("/mcp", "/mcp/"):
        app.router.add_post(path, streamable.post)
        app.router.add_get(path, streamable.get, allow_head=False)
    app.router.add_get("/sse", legacy.get, allow_head=False)
    app.router.add_post("/messages", legacy.post)

    async def end_streams(_app: web.Application) -> None:
        tool.changes.close()

    app.on_shutdown.append(end_streams)
