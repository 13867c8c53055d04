"""A tiny made-up shop and four tasks, in the benchmark's file formats."""

import json
from pathlib import Path

ADDRESS = {
    "address1": "1 Mill Lane",
    "address2": "",
    "city": "Exton",
    "country": "USA",
    "state": "PA",
    "zip": "19341",
}


def _variant(item_id, colour, price, available=True):
    return {
        "item_id": item_id,
        "options": {"colour": colour},
        "available": available,
        "price": price,
    }


def _product(name, product_id, *variants):
    return {"name": name, "product_id": product_id, "variants": {v["item_id"]: v for v in variants}}


def _order(order_id, status, method):
    lines = (("Mug", "p1", "mug-red", 10.1), ("Kettle", "p2", "kettle-red", 30.0))
    return {
        "order_id": order_id,
        "user_id": "u1",
        "address": ADDRESS,
        "items": [
            {"name": n, "product_id": p, "item_id": i, "price": c, "options": {"colour": "red"}}
            for n, p, i, c in lines
        ],
        "status": status,
        "fulfillments": [],
        "payment_history": [
            {"transaction_type": "payment", "amount": 40.1, "payment_method_id": method}
        ],
    }


DB = {
    "products": {
        "p1": _product(
            "Mug",
            "p1",
            _variant("mug-red", "red", 10.1),
            _variant("mug-blue", "blue", 10.3),
            _variant("mug-gold", "gold", 99.0),
            _variant("mug-grey", "grey", 9.0, available=False),
        ),
        "p2": _product(
            "Kettle", "p2", _variant("kettle-red", "red", 30.0), _variant("kettle-tan", "tan", 28.0)
        ),
    },
    "users": {
        "u1": {
            "user_id": "u1",
            "name": {"first_name": "Zoë", "last_name": "Sample"},
            "address": ADDRESS,
            "email": "u1@example.com",
            "payment_methods": {
                "card": {"source": "credit_card", "id": "card"},
                "paypal": {"source": "paypal", "id": "paypal"},
                "gift": {"source": "gift_card", "id": "gift", "balance": 50.0},
                "spent": {"source": "gift_card", "id": "spent", "balance": 0.0},
            },
            "orders": ["#P", "#D"],
        }
    },
    "orders": {"#P": _order("#P", "pending", "card"), "#D": _order("#D", "delivered", "card")},
}

CANCEL = "cancel_pending_order", {"order_id": "#P", "reason": "no longer needed"}
RETURN = (
    "return_delivered_order_items",
    {"order_id": "#D", "item_ids": ["mug-red"], "payment_method_id": "gift"},
)
SWAP = (
    "modify_pending_order_items",
    {
        "order_id": "#P",
        "item_ids": ["mug-red"],
        "new_item_ids": ["mug-blue"],
        "payment_method_id": "gift",
    },
)
MISS = "find_user_id_by_email", {"email": 'it\'s "not"\\ here\n{x}@example.com'}
CALLS = {"cancel": [MISS, CANCEL], "return": [RETURN], "swap": [SWAP], "ask": []}


def _task(name):
    return {
        "id": name,
        "description": {"purpose": None},
        "user_scenario": {
            "persona": None,
            "instructions": {"domain": "retail", "reason_for_call": f"wish:{name}"},
        },
        "initial_state": None,
        "evaluation_criteria": {
            "actions": [{"name": n, "arguments": a, "info": None} for n, a in CALLS[name]],
            "communicate_info": ["1000"] if name == "ask" else [],
            "nl_assertions": ["The agent is polite."] if name == "return" else None,
            "reward_basis": ["DB", "NL_ASSERTION"],
        },
    }


def write(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "db.json": DB,
        "tasks.json": [_task(name) for name in CALLS],
        "split_tasks.json": {"test": ["swap", "ask"]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")
    (folder / "policy.md").write_text("# Rules\nBe kind.\n")
    return folder
