"""An MCP server that lists any number of tools."""

import argparse
from typing import Any

import uvicorn
from mcp import types
from mcp.server import Server

from bench.catalogs import listings

parser = argparse.ArgumentParser()
parser.add_argument("--tools", type=int)
parser.add_argument("--port", type=int)
options = parser.parse_args()
tools = [
    types.Tool(name=f"{server}_{s.name}", description=s.description, input_schema=s.input_schema)
    for server, specs in listings(options.tools).items()
    for s in specs
]


async def list_tools(*_: Any) -> types.ListToolsResult:
    return types.ListToolsResult(tools=tools)


app = Server("many", on_list_tools=list_tools).streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")
