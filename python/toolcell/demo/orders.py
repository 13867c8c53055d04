"""An MCP server over a made-up order book: `python -m toolcell.demo.orders`.

The rows are the same on every start. Due dates run from 2025-07-01 to 2027-02-20.
"""

import argparse
import functools
from collections.abc import Callable
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

import anyio
import msgspec
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route

Order = dict[str, Any]
Status = Literal["open", "paid", "cancelled"]
Field = Literal["id", "customer", "status", "due_date", "total", "currency", "region"]

_DUE_DATES = [(date(2025, 7, 1) + timedelta(days)).isoformat() for days in range(600)]
_CUSTOMERS = [
    f"{name} {trade}"
    for name in ("Alder", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Rowan", "Willow")
    for trade in ("Foods", "Freight", "Labs", "Metals", "Paper", "Textiles", "Tools")
]
_REGIONS = ("north", "south", "east", "west")


def make_orders(open_orders: int = 50_000) -> list[Order]:
    """That many open orders, then a tenth as many paid ones and a fiftieth as many cancelled."""
    statuses = ["open"] * open_orders
    statuses += ["paid"] * (open_orders // 10) + ["cancelled"] * (open_orders // 50)
    orders = []
    state = 2026
    for number, status in enumerate(statuses, 1):
        # Not `random`, whose methods may give other values on another Python version.
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
        cents = 1000 + (state >> 20) % 499_000
        orders.append(
            {
                "id": f"ord_{number:06}",
                "customer": _CUSTOMERS[(state >> 32) % len(_CUSTOMERS)],
                "status": status,
                "due_date": _DUE_DATES[(state >> 44) % len(_DUE_DATES)],
                "total": f"{cents // 100}.{cents % 100:02}",
                "currency": "USD",
                "region": _REGIONS[state >> 62],
            }
        )
    return orders


class Search(Struct, forbid_unknown_fields=True):
    """Every order with a status, as a list of {id, customer, status, due_date (ISO), total
    (decimal string), currency, region}. `fields` picks the keys."""

    status: Status = "open"
    fields: list[Field] | None = None


class ListOrders(Struct, forbid_unknown_fields=True):
    """One page of orders, as {orders, next_cursor}."""

    status: Status = "open"
    cursor: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000


class GetOrder(Struct, forbid_unknown_fields=True):
    """One order, with the amount `refunded` so far."""

    order_id: str


class Refund(Struct, forbid_unknown_fields=True):
    """Refund part or all of an order."""

    order_id: str
    amount: Annotated[float, Meta(gt=0)]
    reason: str = ""


class OrderBook:
    """The orders, and the refunds made since the server started. Bad input is a ValueError."""

    def __init__(self, open_orders: int) -> None:
        self._open_orders = open_orders
        self._refunded: dict[str, Decimal] = {}
        self._refunds = 0

    @functools.cached_property
    def _by_id(self) -> dict[str, Order]:
        return {order["id"]: order for order in make_orders(self._open_orders)}

    @functools.cached_property
    def _by_status(self) -> dict[str, list[Order]]:
        groups: dict[str, list[Order]] = {"open": [], "paid": [], "cancelled": []}
        for order in self._by_id.values():
            groups[order["status"]].append(order)
        return groups

    def search(self, query: Search) -> list[Order]:
        orders = self._by_status[query.status]
        if not (fields := query.fields):
            return orders
        return [{field: order[field] for field in fields} for order in orders]

    def list_orders(self, query: ListOrders) -> dict[str, Any]:
        if query.cursor and not query.cursor.isdecimal():
            raise ValueError("cursor must be the next_cursor of an earlier page")
        orders = self._by_status[query.status]
        start = int(query.cursor or 0)
        end = start + query.limit
        return {"orders": orders[start:end], "next_cursor": str(end) if end < len(orders) else None}

    def get_order(self, query: GetOrder) -> Order:
        if query.order_id not in self._by_id:
            raise ValueError(f"no order {query.order_id}")
        refunded = self._refunded.get(query.order_id, 0)
        return {**self._by_id[query.order_id], "refunded": f"{refunded:.2f}"}

    def refund(self, refund: Refund) -> dict[str, Any]:
        order = self.get_order(GetOrder(refund.order_id))
        amount = Decimal(f"{refund.amount:.2f}")
        left = Decimal(order["total"]) - Decimal(order["refunded"])
        if amount > left:
            raise ValueError(f"only {left} of {refund.order_id} is left to refund")
        self._refunded[refund.order_id] = Decimal(order["refunded"]) + amount
        self._refunds += 1
        return {"refund_id": f"re_{self._refunds:04}", "order_id": order["id"], "amount": amount}


def _describe(name: str, arguments: type[Struct]) -> types.Tool:
    schema = msgspec.json.schema(arguments)["$defs"][arguments.__name__]
    del schema["title"]
    return types.Tool(
        name=name,
        description=" ".join(schema.pop("description").split()),
        input_schema=schema,
        annotations=types.ToolAnnotations(read_only_hint=arguments is not Refund),
    )


def create_server(open_orders: int = 50_000) -> Server[Any]:
    """The server. It answers in JSON text, so that the SDK builds no model for each row."""
    book = OrderBook(open_orders)
    tools: dict[str, tuple[type[Struct], Callable[[Any], object]]] = {
        "search": (Search, book.search),
        "list_orders": (ListOrders, book.list_orders),
        "get_order": (GetOrder, book.get_order),
        "refund": (Refund, book.refund),
    }
    listed = {name: _describe(name, arguments) for name, (arguments, _) in tools.items()}

    async def list_tools(_context: ServerRequestContext[Any], _page: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(listed.values()))

    async def call_tool(
        _context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            if call.name not in tools:
                raise ValueError(f"no tool {call.name}")
            arguments, answer = tools[call.name]
            text = msgspec.json.encode(answer(msgspec.convert(call.arguments or {}, arguments)))
        except (ValueError, msgspec.ValidationError) as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return types.CallToolResult(content=[types.TextContent(text=text.decode())])

    return Server(
        "orders",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda name: listed[name].input_schema if name in listed else None,
    )


def _sse_app(server: Server[Any]) -> Starlette:
    loopback = TransportSecuritySettings(allowed_hosts=["127.0.0.1:*", "localhost:*"])
    transport = SseServerTransport("/messages/", security_settings=loopback)

    async def stream(request: Request) -> Response:
        async with transport.connect_sse(request.scope, request.receive, request._send) as (
            read,
            write,
        ):
            await server.run(read, write, server.create_initialization_options())
        return Response()

    return Starlette(
        routes=[Route("/sse", stream), Mount("/messages/", app=transport.handle_post_message)]
    )


async def _serve_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


def main() -> None:
    """Serve on stdio, or on loopback at /mcp (http) or /sse (sse)."""
    parser = argparse.ArgumentParser(description=main.__doc__)
    parser.add_argument("--transport", choices=["stdio", "http", "sse"], default="stdio")
    parser.add_argument("--port", type=int, default=9001)
    parser.add_argument("--rows", type=int, default=50_000, help="how many open orders")
    options = parser.parse_args()
    server = create_server(options.rows)
    if options.transport == "stdio":
        anyio.run(_serve_stdio, server)
        return
    import uvicorn

    app = server.streamable_http_app() if options.transport == "http" else _sse_app(server)
    uvicorn.run(
        app, host="127.0.0.1", port=options.port, log_level="warning", timeout_graceful_shutdown=1
    )


if __name__ == "__main__":
    main()
