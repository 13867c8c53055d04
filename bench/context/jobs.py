"""The jobs: a question, the servers that hold its answer, and each way of getting it."""

import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from itertools import islice, product
from typing import Any

from mcp.server import Server
from msgspec import Struct

from bench.catalogs import listings
from bench.tau2.data import Reply
from bench.tau2.hosting import mcp_server
from toolcell.contract import ToolSpec
from toolcell.demo import orders


class Job(Struct, frozen=True, kw_only=True):
    """`direct` gives the arguments of `tool` for each direct variant, the leanest last.

    `read` stands in for a model that works the answer out from a direct result. `scripts` run after
    a search for `query`, if the model was not shown the tool's signature. The last one answers.
    """

    title: str
    question: str
    servers: Mapping[str, Server[Any]]
    server: str
    tool: str
    direct: Mapping[str, dict[str, Any]]
    read: Callable[[Any], object]
    query: str
    scripts: tuple[str, ...]


def _overdue(rows: list[dict[str, str]]) -> object:
    totals = [Decimal(row["total"]) for row in rows if row["due_date"] < "2026-11-01"]
    return {"orders": len(totals), "total": str(sum(totals))}


_OVERDUE = """\
from datetime import date
from decimal import Decimal

rows = mcp.orders.search(status="open", fields=["due_date", "total"])
today = date(2026, 12, 1)
late = [row for row in rows if (today - date.fromisoformat(row["due_date"])).days > 30]
total = sum(Decimal(row["total"]) for row in late)
print(json.dumps({"orders": len(late), "total": str(total)}))
"""


def overdue_orders(tools: int = 300, rows: int = 50_000) -> Job:
    def unused(name: str, *_: object) -> Reply:
        return Reply(name, error="This tool is only a definition")

    # The orders server has four tools of its own.
    others = {name: mcp_server(name, specs, unused) for name, specs in listings(tools - 4).items()}
    return Job(
        title=f"{rows:,} rows, {tools} tools",
        question="Today is 2026-12-01. How many open orders are over 30 days overdue, "
        "and what do they total?",
        servers={"orders": orders.create_server(rows), **others},
        server="orders",
        tool="search",
        direct={
            "direct, all fields": {"status": "open"},
            "direct, two fields": {"status": "open", "fields": ["due_date", "total"]},
        },
        read=_overdue,
        query="open orders due date total",
        scripts=('rows = mcp.orders.search(status="open")\nprint(len(rows), rows[0])', _OVERDUE),
    )


def _products(count: int) -> list[dict[str, Any]]:
    kinds = product(
        ("oak", "steel", "bamboo", "glass", "walnut"),
        ("black", "white", "green", "red", "blue", "grey", "yellow", "brown", "orange", "pink"),
        ("desk", "shelf", "stool", "lamp", "table", "bench", "mirror", "tray", "rack", "chair"),
    )
    return [
        {
            "id": f"prod_{number:04}",
            "name": f"{colour.title()} {material} {kind}",
            "material": material,
            "colour": colour,
            "price": (1500 + number * 7919 % 40_000) / 100,
            "in_stock": number % 7 != 0,
        }
        for number, (material, colour, kind) in enumerate(islice(kinds, count), 1)
    ]


def _cheapest_lamp(rows: list[dict[str, Any]]) -> object:
    by_price = sorted(rows, key=lambda row: row["price"])
    best = next(row for row in by_price if row["in_stock"] and row["name"].endswith("oak lamp"))
    return {"id": best["id"], "price": best["price"]}


_LAMP = """\
lamps = [
    p for p in mcp.store.list_products()
    if p["material"] == "oak" and "lamp" in p["name"] and p["in_stock"]
]
best = min(lamps, key=lambda p: p["price"])
print(json.dumps({"id": best["id"], "price": best["price"]}))
"""


def one_product(count: int = 500) -> Job:
    spec = ToolSpec(
        name="list_products",
        description="Every product in the store.",
        input_schema={"type": "object", "properties": {}},
    )
    text = json.dumps(_products(count), separators=(",", ":"))
    return Job(
        title=f"One product among {count}, 1 tool",
        question="Which oak lamp in stock is the cheapest, and what does it cost?",
        servers={"store": mcp_server("store", [spec], lambda name, *_: Reply(name, text))},
        server="store",
        tool="list_products",
        direct={"direct": {}},
        read=_cheapest_lamp,
        query="products",
        scripts=("rows = mcp.store.list_products()\nprint(len(rows), rows[0])", _LAMP),
    )


def one_call() -> Job:
    return Job(
        title="One small call, 4 tools",
        question="Show me order ord_000042.",
        servers={"orders": orders.create_server(100)},
        server="orders",
        tool="get_order",
        direct={"direct": {"order_id": "ord_000042"}},
        read=lambda order: order,
        query="get order",
        scripts=('mcp.orders.get_order(order_id="ord_000042")',),
    )
