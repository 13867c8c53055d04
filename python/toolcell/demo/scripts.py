"""The demo's policy, and the scripts that a model might have written under it."""

NOW = "2026-06-30T09:00:00Z"
DAYS = 30
ORDER = "ord_000042"

POLICY = """\
version = 1

[servers.orders]
command = ["${TOOLCELL_PYTHON}", "-m", "toolcell.demo.orders"]
read = ["search", "get_order"]
write = ["refund"]

[servers.orders.tools.refund]
approval = true
arguments.amount = { type = "number", maximum = 500 }
"""

OVERDUE = f"""\
import json
from datetime import date, timedelta
from decimal import Decimal

orders = mcp.orders.search(status="open", fields=["id", "due_date", "total"])
cutoff = date.today() - timedelta(days={DAYS})
late = [o for o in orders if date.fromisoformat(o["due_date"]) < cutoff]
late.sort(key=lambda o: Decimal(o["total"]), reverse=True)
print(json.dumps({{
    "overdue": len(late),
    "total": str(sum(Decimal(o["total"]) for o in late)),
    "largest": [o["id"] for o in late[:3]],
}}))
"""

TOO_LARGE = f'mcp.orders.refund(order_id="{ORDER}", amount=900)'

RUNAWAY = """\
while True:
    try:
        while True:
            pass
    except BaseException:
        pass
"""

REFUND = f"""\
mcp.orders.refund(order_id="{ORDER}", amount=7.5, reason="damaged")
print("Refunded so far:", mcp.orders.get_order("{ORDER}")["refunded"])
"""

REFUNDED = f'mcp.orders.get_order("{ORDER}")["refunded"]'
