"""The retail tools that change data. A docstring is the description that the model reads.

The order of checks, each message, and the use of binary floats are the benchmark's, and so are the
oddities marked below. Tidying any of them changes which databases count as correct.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from bench.tau2.data import Row
from bench.tau2.database import Database, Rejected
from bench.tau2.reads import OrderId, get_order_details, get_product_details, get_user_details

Items = Annotated[list[str], Meta(description="Item ids from the order, once for each unit.")]
NewItems = Annotated[
    list[str], Meta(description="For each of item_ids in turn, a variant of the same product.")
]
Method = Annotated[str, Meta(description="The id of one of the user's payment methods.")]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Rejected(message)


def _method(db: Database, order: Row, method_id: str) -> Row:
    methods: dict[str, Row] = get_user_details(db, order["user_id"])["payment_methods"]
    _require(method_id in methods, "Payment method not found")
    return methods[method_id]


def _require_funds(method: Row, amount: float, purpose: str) -> None:
    short = method["source"] == "gift_card" and method["balance"] < amount
    _require(not short, f"Insufficient gift card balance to pay for the {purpose}")


def _require_items(order: Row, item_ids: list[str], message: str) -> None:
    held = Counter(line["item_id"] for line in order["items"])
    for item_id, wanted in Counter(item_ids).items():
        _require(wanted <= held[item_id], message.format(item_id))


def _transact(db: Database, order: Row, kind: str, amount: float, method_id: str) -> None:
    method = _method(db, order, method_id)
    entry = {"transaction_type": kind, "amount": amount, "payment_method_id": method_id}
    order["payment_history"].append(entry)
    if method["source"] == "gift_card":
        user = get_user_details(db, order["user_id"])
        balance = method["balance"] + (amount if kind == "refund" else -amount)
        user["payment_methods"][method_id]["balance"] = round(balance, 2)
        db.put("users", order["user_id"], user)


def _line(order: Row, item_id: str) -> Row:
    return next(line for line in order["items"] if line["item_id"] == item_id)


def _variants(
    db: Database, order: Row, old_ids: list[str], new_ids: list[str], *, distinct: bool
) -> Iterator[Row]:
    for old, new in zip(old_ids, new_ids, strict=True):
        if distinct:
            _require(old != new, "The new item id should be different from the old item id")
        variants = get_product_details(db, _line(order, old)["product_id"])["variants"]
        _require(new in variants, "Variant not found")
        _require(variants[new]["available"], f"New item {new} not found or available")
        yield variants[new]


def _difference(order: Row, old_ids: list[str], variants: list[Row]) -> float:
    # Not sum(), which corrects for rounding from Python 3.12 on.
    difference = 0.0
    for old, variant in zip(old_ids, variants, strict=True):
        difference += variant["price"] - _line(order, old)["price"]
    return difference


def _address(*values: str) -> Row:
    names = "address1", "address2", "city", "country", "state", "zip"
    return dict(zip(names, values, strict=True))


def cancel_pending_order(db: Database, order_id: OrderId, reason: str) -> Row:
    """Cancel and refund a pending order; reason is 'no longer needed' or 'ordered by mistake'."""
    order = get_order_details(db, order_id)
    _require(order["status"] == "pending", "Non-pending order cannot be cancelled")
    _require(reason in ("no longer needed", "ordered by mistake"), "Invalid reason")
    # Oddity: earlier refunds are refunded too.
    for entry in list(order["payment_history"]):
        _transact(db, order, "refund", entry["amount"], entry["payment_method_id"])
    return db.put("orders", order_id, order | {"status": "cancelled", "cancel_reason": reason})


def modify_pending_order_address(
    db: Database,
    order_id: OrderId,
    address1: str,
    address2: str,
    city: str,
    state: str,
    country: str,
    zip: str,
) -> Row:
    """Change where a pending order ships; state and country are short, as in 'TX' and 'USA'."""
    order = get_order_details(db, order_id)
    _require("pending" in order["status"], "Non-pending order cannot be modified")
    order["address"] = _address(address1, address2, city, country, state, zip)
    return db.put("orders", order_id, order)


def modify_user_address(
    db: Database,
    user_id: str,
    address1: str,
    address2: str,
    city: str,
    state: str,
    country: str,
    zip: str,
) -> Row:
    """Change a user's default address; state and country are short, as in 'TX' and 'USA'."""
    user = get_user_details(db, user_id)
    user["address"] = _address(address1, address2, city, country, state, zip)
    return db.put("users", user_id, user)


def modify_pending_order_payment(db: Database, order_id: OrderId, payment_method_id: Method) -> Row:
    """Pay for a pending order with another method, and refund the first one."""
    order = get_order_details(db, order_id)
    _require("pending" in order["status"], "Non-pending order cannot be modified")
    method = _method(db, order, payment_method_id)
    _require(
        [entry["transaction_type"] for entry in order["payment_history"]] == ["payment"],
        "There should be exactly one payment for a pending order",
    )
    paid = order["payment_history"][0]
    _require(
        paid["payment_method_id"] != payment_method_id,
        "The new payment method should be different from the current one",
    )
    _require_funds(method, paid["amount"], "order")
    _transact(db, order, "payment", paid["amount"], payment_method_id)
    _transact(db, order, "refund", paid["amount"], paid["payment_method_id"])
    return db.put("orders", order_id, order)


def modify_pending_order_items(
    db: Database,
    order_id: OrderId,
    item_ids: Items,
    new_item_ids: NewItems,
    payment_method_id: Method,
) -> Row:
    """Swap items of a pending order for other variants and settle the difference, once an order."""
    order = get_order_details(db, order_id)
    _require(order["status"] == "pending", "Non-pending order cannot be modified")
    _require_items(order, item_ids, "{} not found")
    _require(len(item_ids) == len(new_item_ids), "The number of items to be exchanged should match")
    variants = list(_variants(db, order, item_ids, new_item_ids, distinct=True))
    # Oddity: the difference is not rounded.
    difference = _difference(order, item_ids, variants)
    _require_funds(_method(db, order, payment_method_id), difference, "new item")
    kind = "payment" if difference > 0 else "refund"
    _transact(db, order, kind, abs(difference), payment_method_id)
    for old, new in zip(item_ids, new_item_ids, strict=True):
        # Oddity: each line gets the price and options of the last pair's variant.
        last = variants[-1]
        _line(order, old).update(item_id=new, price=last["price"], options=last["options"])
    return db.put("orders", order_id, order | {"status": "pending (item modified)"})


def exchange_delivered_order_items(
    db: Database,
    order_id: OrderId,
    item_ids: Items,
    new_item_ids: NewItems,
    payment_method_id: Method,
) -> Row:
    """Request other variants for delivered items; an order allows one exchange or one return."""
    order = get_order_details(db, order_id)
    _require(order["status"] == "delivered", "Non-delivered order cannot be exchanged")
    _require_items(order, item_ids, "Number of {} not found.")
    _require(
        len(item_ids) == len(new_item_ids), "The number of items to be exchanged should match."
    )
    variants = list(_variants(db, order, item_ids, new_item_ids, distinct=False))
    difference = round(_difference(order, item_ids, variants), 2)
    _require_funds(_method(db, order, payment_method_id), difference, "price difference")
    order.update(
        status="exchange requested",
        exchange_items=sorted(item_ids),
        exchange_new_items=sorted(new_item_ids),
        exchange_payment_method_id=payment_method_id,
        exchange_price_difference=difference,
    )
    return db.put("orders", order_id, order)


def return_delivered_order_items(
    db: Database, order_id: OrderId, item_ids: Items, payment_method_id: Method
) -> Row:
    """Request a return of delivered items, refunded to the original method or to a gift card."""
    order = get_order_details(db, order_id)
    _require(order["status"] == "delivered", "Non-delivered order cannot be returned")
    _require(
        _method(db, order, payment_method_id)["source"] == "gift_card"
        or payment_method_id == order["payment_history"][0]["payment_method_id"],
        "Payment method should be the original payment method",
    )
    _require_items(order, item_ids, "Some item not found")
    order.update(
        status="return requested",
        return_items=sorted(item_ids),
        return_payment_method_id=payment_method_id,
    )
    return db.put("orders", order_id, order)


TOOLS = (
    cancel_pending_order,
    modify_pending_order_address,
    modify_user_address,
    modify_pending_order_payment,
    modify_pending_order_items,
    exchange_delivered_order_items,
    return_delivered_order_items,
)
