from decimal import Decimal

import pytest

from tests.catalog.build import INT, STR, doubling, nested, record
from toolcell.catalog.schemas import BadSchema, SchemaChecker

TREE = record({"name": STR, "children": {"type": "array", "items": {"$ref": "#"}}})


@pytest.mark.parametrize(
    ("schema", "value", "problem"),
    [
        (TREE, {"children": [{"name": "a"}]}, None),
        (TREE, {"children": [{"name": 1}]}, "$.children[0].name must be string, not integer"),
        (record({}, ["id"]), {}, "$ lacks the key 'id'"),
        ({"maximum": 5}, Decimal("5.000000000000000000001"), "$ must be at most 5"),
        ({"maximum": 2**63}, 2**63 + 1, f"$ must be at most {2**63}"),
        ({"maxLength": 2}, "secret", "$ must have at most 2 characters"),
        ({"pattern": "^(a+)+$"}, "a" * 5000 + "b", "$ must match '^(a+)+$'"),
        ({"anyOf": [record({"a": INT}), STR]}, {"a": "x"}, "$.a must be integer, not string"),
        ({"oneOf": [INT, {"minimum": 0}]}, 1, "$ must match one of its alternatives"),
        ({"$schema": "urn:unknown", "type": "null"}, None, None),
        ({"minLength": 1}, "\ud800", "$ is not plain JSON with well-formed text"),
        ({"items": record({"a": INT})}, [{"a": 1}] * 200_000, None),
    ],
    ids=lambda _: "",
)
def test_problems_name_the_place_and_the_rule(schema, value, problem):
    assert SchemaChecker(schema).problem(value) == problem


def test_a_file_is_never_read(tmp_path):
    (target := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(BadSchema, match="pointer into this schema"):
        SchemaChecker({"$ref": target.as_uri()})


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"$ref": "http://127.0.0.1:9/schema"}, "pointer into this schema"),
        ({"$ref": "#/nowhere"}, "pointer into this schema"),
        ({"$ref": "#"}, "loop"),
        ({"$dynamicRef": "#a"}, "not supported"),
        (record({"a": {"$id": "urn:a", "items": {"$ref": "#"}}}), "nested \\$id"),
        ({"type": "text"}, r"at \$.type"),
        ({"pattern": "(a{999}){999}"}, "too large"),
        ({"allOf": [{"pattern": f"a{n}"} for n in range(101)]}, "patterns"),
        ({"enum": list(range(30_000))}, "more than 20,000"),
        (nested(5000, lambda inner: {"not": inner}, {}), "nested"),
        (nested(12, lambda s: {"allOf": [s], "unevaluatedProperties": False}, {}), "rules"),
        *((doubling(keyword, 30), "rules") for keyword in ("allOf", "anyOf", "oneOf")),
    ],
    ids=lambda _: "",
)
def test_unfit_schemas_are_refused(schema, why):
    with pytest.raises(BadSchema, match=why):
        SchemaChecker(schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2}, nested(60, lambda v: [v], 1)),
        ({"items": {"allOf": [{"minimum": n} for n in range(1500)]}}, [2000] * 300_000),
        ({"pattern": "[ab]*a[ab]{2000}c"}, "ab" * 500_000),
    ],
    ids=["recursion", "width", "pattern"],
)
def test_a_costly_check_is_refused_before_it_starts(schema, value):
    assert SchemaChecker(schema).problem(value) == "$ is too costly to check against this schema"


def test_a_costly_explanation_is_skipped():
    checker = SchemaChecker({"anyOf": [{"items": STR}, {"type": "null"}]})
    assert checker.problem([1] * 100_000) == "$ does not match the schema"
