import json

import pytest

from toolcell.catalog.shapes import shape


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("secret", "str"),
        ([], "[]"),
        ([1, None, 2.5], "[int|float|None]"),
        (
            {"orders": [{"id": "a", "total": 1.5}, {"id": "b", "paid": True}], "next": None},
            "{orders: [{id: str, total: float, paid: bool}], next: None}",
        ),
        ({"address1": "a", "city": "b", "zip": "c"}, "{address1: str, city: str, zip: str}"),
        ({"widgets": [1]}, "{widgets: [int]}"),
        ({"alice": {"name": "A"}, "bob": {"name": "B"}}, "{<key>: {name: str}}"),
        ({"Paris": 3, "Oslo": 4.5}, "{<key>: int|float}"),
        ({"count": 2, "u1": [1]}, "{count: int, <key>: [int]}"),
    ],
)
def test_keys_and_types(value, expected):
    assert shape(json.dumps(value).encode()) == expected


@pytest.mark.parametrize(
    "key",
    ["1008", "#W2378156", "card_9513926", "a@b.org", "2026-01-02", "/a/b", "Ada King", "x\x1b[2J"],
)
def test_a_key_that_is_data_stays_out(key):
    assert shape(json.dumps({key: {"id": 1}}).encode()) == "{<key>: {id: int}}"


def test_any_result_gives_a_short_answer():
    wide = {f"{a}{b}_name": {"id": 1} for a in "abcdefghij" for b in "abcdefghij"}
    assert len(shape(json.dumps(wide).encode())) <= 400
    assert shape(b"[" * 100_000 + b"]" * 100_000) == "list"
