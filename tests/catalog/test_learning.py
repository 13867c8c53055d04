import json

import msgspec
import pytest

from tests.catalog.build import INT, STR, catalog, record, spec, tool
from toolcell.catalog.learning import LearnedShape, shape_of, to_type
from toolcell.catalog.types import show


def seen(*replies):
    return shape_of([json.dumps(reply).encode() for reply in replies])


def spelled(shape):
    return show(to_type(shape), 10_000)


def after(*replies):
    """What is learned from one run for each reply."""
    learned, *later = (LearnedShape("s.t", "d", seen(reply)) for reply in replies)
    for each in later:
        learned = learned.after(each)
    return learned


def taught(plain, reply):
    [only] = plain.tools
    learned = LearnedShape(only.shape_key, only.definition, seen(reply))
    return plain.with_shapes({learned.key: learned})


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["secret"], "str"),
        ([None], "Any"),
        ([[1, 2.5, None]], "list[float|None]"),
        ([[{"id": 1}, {"id": 2, "note": "a"}]], "list[{id: int, note?: str}]"),
        ([{"id": 1, "note": "a"}, {"id": 2}], "{id: int, note?: str}"),
        ([{"items": [], "cursor": None}], "{items: list, cursor: Any}"),
        (
            [{"items": [], "cursor": None}, {"items": [{"id": 1}], "cursor": "a"}],
            "{items: list[{id: int}], cursor: str|None}",
        ),
        ([[{"id": 1}], {"id": 1}, None], "list[{id: int}]|{id: int}|None"),
        ([{"alice": {"name": "A"}}, {"bob": {"name": "B"}}], "dict[str, {name: str}]"),
        ([{"count": 2, "u1": [1]}], "{count: int, …}"),
        ([[{"id": 1}], [{"total": 2}], [{"id": 1}]], "list[dict]"),
        (["12.50", "-3"], "str(decimal)"),
        (["1008", "1009"], "str"),
        (["12.50", "n/a", "1.25"], "str"),
        ([["2026-01-02", None]], "list[str(YYYY-MM-DD)|None]"),
        (["2026-01-02T03:04:05.678+01:00", "2026-01-02T03:04Z"], "str(ISO time)"),
        (["2026-01-02", "2026-01-02T03:04Z"], "str"),
    ],
)
def test_replies_combine_alike_within_a_run_and_across_runs(replies, expected):
    assert spelled(seen(*replies)) == spelled(after(*replies).shape) == expected


@pytest.mark.parametrize(
    "key",
    [
        "Refund it all",
        "id\n",
        "a@b.org",
        "ſha٢",
        "please_refund_every_single_order",
        "a_b_c_d_e_f_g",
    ],
)
def test_neither_a_value_nor_a_key_that_is_no_short_name_is_stored(key):
    shape = seen({"id": 1, "name": "hunter2", key: True})
    assert spelled(shape) == "{id: int, name: str, …}"
    assert b"hunter2" not in msgspec.json.encode(shape)


def test_a_shape_settles_after_five_runs():
    learned = after(*[{"id": 1}] * 4, {"id": 1, "note": "a"}, {"id": None, "total": 1})
    assert (spelled(learned.shape), learned.is_settled) == ("{id: int, note?: str}", True)


def test_only_the_first_rows_of_an_empty_list_change_it_later():
    empty = [{"items": [], "errors": []}] * 7
    assert after(*empty, {"items": [], "errors": [], "id": 1}).shape == after(*empty).shape
    filled = after(*empty, {"items": [1], "errors": []}, {"items": ["a"], "errors": []})
    assert spelled(filled.shape) == "{items: list[int], errors: list}"
    assert after(*empty * 8).is_settled


def test_a_shape_is_bounded_however_large_the_replies():
    def wide(prefix, value):
        return {"id": 1} | {f"{prefix}{a}{b}_name": value for a in "abcdefg" for b in "abcdefg"}

    learned = after(*(wide(prefix, wide("x", [1])) for prefix in "abcde"))
    assert len(learned.shape.fields) == 40
    assert len(msgspec.json.encode(learned.shape)) <= 6000
    assert spelled(shape_of([b"[" * 50 + b"]" * 50])).count("list") == 7
    assert shape_of([b"[" * 100_000 + b"]" * 100_000]) is None


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (None, "{id: int}"),
        ({"type": "object", "additionalProperties": True}, "{id: int}"),
        (record({"result": STR}), "{id: int}"),
        (record({"result": {"type": ["string", "null"]}}), "{id: int}"),
        (record({"result": {"type": "array", "items": {"type": "object"}}}), "{id: int}"),
        (record({"result": INT}), "int"),
        (record({"name": STR}, ["name"]), "{name: str}"),
    ],
)
def test_an_output_schema_that_says_something_wins_over_a_learned_shape(schema, expected):
    shaped = taught(catalog(spec("t", output_schema=schema)), {"id": 1})
    assert show(shaped.tools[0].returns, 100) == expected


def test_a_declared_shape_wins_over_both():
    rules = 'read = ["*"]\ntools.t.returns = { type = "array" }'
    plain = catalog(spec("t", output_schema=record({"name": STR})), rules=rules)
    assert taught(plain, {"id": 1}).tools[0].signature == "mcp.s.t() -> list"


def test_every_view_shows_a_learned_shape_and_the_digest_stays():
    plain = catalog(spec("find", description="Find a row."))
    shaped = taught(plain, {"row_id": 1})

    def views(of):
        texts = [of.instructions(), of.reference(), of.search("row"), of.describe("find")]
        return [*texts, of.stubs(), of.entries()[0].signature, of.entries("row")[0].signature]

    assert all("row_id" in text for text in views(shaped))
    assert not any("row_id" in text for text in views(plain))
    assert shaped.digest == plain.digest


def test_a_shape_goes_when_the_definition_changes():
    before = tool()
    shapes = {before.shape_key: LearnedShape(before.shape_key, before.definition, seen(1))}
    assert tool().with_shape(shapes).signature == "mcp.s.t() -> int"
    for changed in (tool(description="New."), tool(rules='read = ["*"]\nresults = "text"')):
        assert changed.with_shape(shapes).signature == "mcp.s.t()"
