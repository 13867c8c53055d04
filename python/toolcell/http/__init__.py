"""The HTTP service: the API, MCP server, bridge and console on one port."""

from toolcell.http.options import ServeOptions
from toolcell.http.server import create_app, listening, serve

__all__ = ["ServeOptions", "create_app", "listening", "serve"]
