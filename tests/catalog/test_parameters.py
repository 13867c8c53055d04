import pytest

from tests.catalog.build import INT, STR, record, tool
from toolcell.catalog import BadArguments

NULLABLE = {"anyOf": [STR, {"type": "null"}]}
SEARCH = tool({"from": STR, "cik-A": INT, "note": NULLABLE, "kind": {"enum": ["a", "b"]}}, ["from"])


@pytest.mark.parametrize(
    ("args", "kwargs", "sent"),
    [
        (["x", 1], {}, {"from": "x", "cik-A": 1}),
        ([], {"from_": "x", "cik_A": 1}, {"from": "x", "cik-A": 1}),
        ([], {"from": "x", "cik-A": 1}, {"from": "x", "cik-A": 1}),
        ([{"from": "x"}], {"cik_A": 1}, {"from": "x", "cik-A": 1}),
        (["x", None, None, None], {}, {"from": "x", "note": None}),
        (["x", 1234567890123456789], {}, {"from": "x", "cik-A": 1234567890123456789}),
    ],
)
def test_calls_map_to_wire_names(args, kwargs, sent):
    assert SEARCH.arguments(args, kwargs) == sent


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ([], {}, "needs 'from_'"),
        (["x"], {"from_": "y"}, "two values"),
        ([], {"from": "x", "from_": "y"}, "two values"),
        (["x"] * 5, {}, "takes 4 positional arguments, but got 5"),
        (["x"], {"nte": "y"}, "no parameter 'nte'; did you mean 'note'"),
        (["x"], {"": 1}, "no parameter ''"),
        ([None], {}, "from must be string, not null"),
        (["x"], {"note": 1}, "note must be string or null, not integer"),
        (["x"], {"kind": "c"}, r"kind must be one of \['a', 'b'\]"),
    ],
)
def test_a_bad_call_gets_the_problem_and_the_signature(args, kwargs, problem):
    with pytest.raises(BadArguments, match=problem) as caught:
        SEARCH.arguments(args, kwargs)
    assert caught.value.hint == "mcp.s.t(from_: str, cik_A?: int, note?: str, kind?: 'a'|'b')"


@pytest.mark.parametrize("first", [{"type": "object"}, {}, {"anyOf": [STR, record({})]}])
def test_a_dict_stays_positional_where_the_first_parameter_may_be_one(first):
    assert tool({"filter": first}).arguments([{"filter": 1}], {}) == {"filter": {"filter": 1}}


def test_colliding_parameters_stay_apart():
    both = tool({"a-b": INT, "a_b": INT})
    assert both.arguments([], {"a_b": 1, "a-b": 2}) == {"a_b": 1, "a-b": 2}
    assert both.signature == "mcp.s.t(**{'a-b'?: int}, a_b?: int)"
    with pytest.raises(BadArguments, match="cannot tell"):
        tool(schema=record({"a-b": INT, "a.b": INT}) | {"additionalProperties": True}).arguments(
            [], {"a_b": 1}
        )


@pytest.mark.parametrize(
    "schema", [{"type": "object"}, record({"a": INT}) | {"additionalProperties": INT}]
)
def test_an_open_schema_takes_other_keywords(schema):
    assert tool(schema=schema).arguments([], {"b": 1}) == {"b": 1}


def test_parameters_behind_ref_and_all_of():
    parts = {"$defs": {"a": record({"x": INT}, ["x"])}}
    joined = tool(schema=parts | {"allOf": [{"$ref": "#/$defs/a"}, record({"y": STR})]})
    assert joined.arguments([1, "b"], {}) == {"x": 1, "y": "b"}


def test_bound_parameters_are_hidden_and_left_for_the_policy_to_refuse():
    rules = 'read = ["*"]\nbind_arguments = { "tenant-id" = "tenant" }'
    properties = {"tenant-id": STR, "q": {"$ref": "#/properties/tenant-id"}}
    bound = tool(properties, ["tenant-id", "q"], rules=rules)
    assert bound.signature == "mcp.s.t(q: str)"
    assert bound.arguments(["a"], {}) == {"q": "a"}
    assert bound.arguments(["a"], {"tenant_id": None}) == {"q": "a", "tenant-id": None}
    with pytest.raises(BadArguments, match="must be string"):
        bound.arguments([1], {})


def test_a_pattern_with_look_ahead_is_left_to_the_server():
    mail = tool({"to": STR | {"pattern": r"^(?!\.).+@.+$"}})
    assert mail.arguments(["a@b"], {}) == {"to": "a@b"}
    with pytest.raises(BadArguments, match="must be string"):
        mail.arguments([1], {})


def test_a_required_parameter_with_a_default_may_be_left_out():
    kind = {"type": "string", "default": "note"}
    options = record({"kind": kind, "size": kind}, ["kind"])
    properties = {"kind": {"$ref": "#/$defs/kind"}, "all": {"type": "array", "items": options}}
    create = tool(schema=record(properties, ["kind"]) | {"$defs": {"kind": kind}})
    assert "kind: str='note'" in create.signature
    assert create.arguments([], {}) == create.arguments([None], {}) == {"kind": "note"}
    assert create.arguments(["task", [{}]], {}) == {"kind": "task", "all": [{"kind": "note"}]}


def test_a_default_that_its_own_type_refuses_is_not_sent():
    with pytest.raises(BadArguments, match="needs 'kind'"):
        tool({"kind": {"type": "string", "default": None}}, ["kind"]).arguments([], {})
