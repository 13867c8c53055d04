"""An MCP server with one tool, `execute_python`, on streamable HTTP, legacy SSE and stdio."""

from toolcell.mcp_server.routes import mount
from toolcell.mcp_server.stdio import serve_stdio

__all__ = ["mount", "serve_stdio"]
