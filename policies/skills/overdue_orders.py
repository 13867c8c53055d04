from datetime import date, timedelta
from decimal import Decimal

import mcp


def overdue_orders(days: int = 30, today: str | None = None) -> dict:
    """Count and total the open orders more than `days` past due, as {count, total}.

    `today` is an ISO date, and defaults to the run's own.
    """
    cutoff = (date.fromisoformat(today) if today else date.today()) - timedelta(days=days)
    count = 0
    total = Decimal("0.00")
    for order in mcp.orders.search(status="open", fields=["due_date", "total"]):
        if date.fromisoformat(order["due_date"]) < cutoff:
            count += 1
            total += Decimal(order["total"])
    return {"count": count, "total": str(total)}
