"""The orders server as the SDK's decorators would make it: with structured results."""

import argparse
from typing import Any

import uvicorn
from mcp.server.mcpserver import MCPServer

from toolcell.demo.orders import ListOrders, OrderBook, Search

book = OrderBook(50_000)
server = MCPServer("orders", log_level="WARNING")


@server.tool()
async def search(status: str, fields: list[str]) -> list[dict[str, Any]]:
    return book.search(Search(status=status, fields=fields))


@server.tool()
async def list_orders(status: str, limit: int, cursor: str | None = None) -> dict[str, Any]:
    return book.list_orders(ListOrders(status=status, cursor=cursor, limit=limit))


parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
port = parser.parse_args().port
uvicorn.run(server.streamable_http_app(), host="127.0.0.1", port=port, log_level="warning")
