import mcp


def total_amount(n: int) -> int:
    """Add up the amounts in the first page of n rows."""
    return sum(row["amount"] for row in mcp.shop.list_rows(n=n)["items"])
