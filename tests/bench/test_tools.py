import json

import pytest

from bench.tau2 import tools
from tests.bench.sample import ADDRESS, CANCEL, RETURN, SWAP

MODIFY, EXCHANGE = "modify_pending_order_items", "exchange_delivered_order_items"
PAY, MOVE = "modify_pending_order_payment", "modify_pending_order_address"
TRADE = SWAP[1] | {"order_id": "#D"}


@pytest.fixture
def call(retail):
    return lambda name, arguments: tools.call(retail.open("s"), name, arguments)


@pytest.fixture
def record(call):
    return lambda name, arguments: json.loads(call(name, arguments).result)


def balance(record):
    return record("get_user_details", {"user_id": "u1"})["payment_methods"]["gift"]["balance"]


def history(order):
    return [tuple(entry.values()) for entry in order["payment_history"]]


def test_lookups(call, record):
    assert call("find_user_id_by_email", {"email": "U1@Example.com"}).result == "u1"
    who = {"first_name": "ZOË", "last_name": "sample", "zip": "19341"}
    assert call("find_user_id_by_name_zip", who).result == "u1"
    assert call("list_all_product_types", {}).result == '{"Kettle": "p2", "Mug": "p1"}'
    assert record("get_item_details", {"item_id": "kettle-tan"})["price"] == 28.0
    order = record("get_order_details", {"order_id": "#P"})
    assert list(order.items())[7] == ("cancel_reason", None)


def test_cancelling_after_a_change_of_payment_refunds_every_transaction(record):
    record(PAY, {"order_id": "#P", "payment_method_id": "gift"})
    assert balance(record) == 9.9
    order = record(*CANCEL)
    assert [(kind, method) for kind, _, method in history(order)] == [
        ("payment", "card"),
        ("payment", "gift"),
        ("refund", "card"),
        ("refund", "card"),
        ("refund", "gift"),
        ("refund", "card"),
    ]
    assert (order["status"], balance(record)) == ("cancelled", 50.0)


def test_a_modified_order_keeps_float_noise_and_can_still_be_moved(call, record):
    assert history(record(*SWAP))[-1] == ("payment", 0.20000000000000107, "gift")
    assert balance(record) == 49.8
    moved = record(MOVE, {"order_id": "#P", **ADDRESS, "city": "Avon"})
    assert list(moved["address"].items()) == list((ADDRESS | {"city": "Avon"}).items())
    assert call(*CANCEL).error == "Non-pending order cannot be cancelled"


def test_each_modified_line_gets_the_last_variants_price(record):
    pairs = {"item_ids": ["mug-red", "kettle-red"], "new_item_ids": ["mug-blue", "kettle-tan"]}
    order = record(MODIFY, SWAP[1] | pairs)
    lines = [(line["item_id"], line["price"]) for line in order["items"]]
    assert lines == [("mug-blue", 28.0), ("kettle-tan", 28.0)]
    assert (history(order)[-1][0], balance(record)) == ("refund", 51.8)


def test_an_exchange_sorts_its_ids_rounds_and_moves_no_money(record):
    pairs = {"item_ids": ["mug-red", "kettle-red"], "new_item_ids": ["mug-blue", "kettle-red"]}
    order = record(EXCHANGE, TRADE | pairs)
    assert order["exchange_new_items"] == ["kettle-red", "mug-blue"]
    assert (order["exchange_price_difference"], len(history(order))) == (0.2, 1)
    assert balance(record) == 50.0


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("get_order_details", {"order_id": "P"}, "Order not found"),
        ("get_item_details", {"item_id": "p1"}, "Item not found"),
        ("get_user_details", {"user_id": "' OR 1 --"}, "User not found"),
        ("get_user_details", {"user_id": 1}, "Expected `str`, got `int` - at `$.user_id`"),
        ("drop", {}, "There is no tool drop"),
        (CANCEL[0], {"order_id": "#P", "reason": "whim"}, "Invalid reason"),
        (MOVE, {"order_id": "#D", **ADDRESS}, "Non-pending order cannot be modified"),
        (PAY, {"order_id": "#P", "payment_method_id": "cash"}, "Payment method not found"),
        (
            PAY,
            {"order_id": "#P", "payment_method_id": "card"},
            "The new payment method should be different from the current one",
        ),
        (
            PAY,
            {"order_id": "#P", "payment_method_id": "spent"},
            "Insufficient gift card balance to pay for the order",
        ),
        (MODIFY, SWAP[1] | {"item_ids": ["mug-red"] * 2}, "mug-red not found"),
        (
            MODIFY,
            SWAP[1] | {"new_item_ids": []},
            "The number of items to be exchanged should match",
        ),
        (
            MODIFY,
            SWAP[1] | {"new_item_ids": ["mug-red"]},
            "The new item id should be different from the old item id",
        ),
        (MODIFY, SWAP[1] | {"new_item_ids": ["kettle-tan"]}, "Variant not found"),
        (
            MODIFY,
            SWAP[1] | {"new_item_ids": ["mug-gold"]},
            "Insufficient gift card balance to pay for the new item",
        ),
        (EXCHANGE, SWAP[1], "Non-delivered order cannot be exchanged"),
        (EXCHANGE, TRADE | {"item_ids": ["x"]}, "Number of x not found."),
        (
            EXCHANGE,
            TRADE | {"new_item_ids": ["mug-grey"]},
            "New item mug-grey not found or available",
        ),
        (
            RETURN[0],
            RETURN[1] | {"payment_method_id": "paypal"},
            "Payment method should be the original payment method",
        ),
        (RETURN[0], RETURN[1] | {"item_ids": ["x"]}, "Some item not found"),
    ],
)
def test_a_failed_call_says_why_and_changes_nothing(retail, call, name, arguments, error):
    assert call(name, arguments).error == error
    assert retail.changes("s") == []


@pytest.mark.parametrize(
    ("expression", "value"),
    [(" 2 + 3 * 3", "11.0"), ("-2 ** 2", "-4.0"), ("7 // 2", "3.0"), ("(1 + .0) / 3", "0.33")],
)
def test_calculate(call, expression, value):
    assert call("calculate", {"expression": expression}).result == value


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("abs(1)", "Invalid characters in expression"),
        ("1 / 0", "division by zero"),
        ("1 +", "invalid syntax"),
        ("", "invalid syntax"),
        ("9 ** 9 ** 9", "too large"),
        ("(9 ** 999) ** 999", "too large"),
        ("9 ** 999", "too large"),
        ("9. ** 999", "range"),
        ("(-1) ** .5", "complex"),
        ("...", "not arithmetic"),
        ("2(3)", "not arithmetic"),
        ("(" * 400 + "1" + ")" * 400, "nested"),
        ("-" * 999 + "1", "nested"),
        ("1+" * 600 + "1", "longer than 1000"),
    ],
    ids=lambda text: text[:16],
)
def test_calculate_refuses(call, expression, error):
    assert error in call("calculate", {"expression": expression}).error
