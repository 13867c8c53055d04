import pytest

from toolcell.catalog.tool import BadArguments, Parameters

NUMBER, INTEGER, STRING = ({"type": name} for name in ("number", "integer", "string"))


def bind(schema, value):
    whole = {"type": "object", "properties": {"x": schema}, "$defs": {"Amount": NUMBER}}
    return Parameters(whole).bind([], {"x": value})["x"]


@pytest.mark.parametrize(
    ("schema", "value", "sent"),
    [
        (NUMBER, "10.50", 10.5),
        (NUMBER, "-0.1", -0.1),
        (NUMBER, "1E+2", 100.0),
        (NUMBER, "7", 7),
        (INTEGER, "3.00", 3),
        (INTEGER, "12345678901234567890123", 12345678901234567890123),
        ({"anyOf": [{"$ref": "#/$defs/Amount"}, {"type": "null"}]}, "1.5", 1.5),
        ({"type": ["number", "string"]}, "1.5", "1.5"),
        ({"prefixItems": [STRING, {}], "items": NUMBER}, ["1", "2", "3"], ["1", "2", 3]),
        (
            {"items": {"properties": {"n": NUMBER, "id": {"anyOf": [NUMBER, STRING]}}}},
            [{"n": "1.5", "id": "2", "note": "3"}],
            [{"n": 1.5, "id": "2", "note": "3"}],
        ),
    ],
)
def test_a_decimal_string_becomes_the_number_that_is_wanted(schema, value, sent):
    assert repr(bind(schema, value)) == repr(sent)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *[(NUMBER, text) for text in ("0.1234567890123456789", "9007199254740993", "1e999")],
        *[(NUMBER, text) for text in ("NaN", "007", " 1", "1\n", "1_0", "\u0661", "")],
        (INTEGER, "1.5"),
        (NUMBER | {"maximum": 5}, "10.50"),
    ],
)
def test_any_other_string_is_refused(schema, value):
    with pytest.raises(BadArguments):
        bind(schema, value)


def test_a_schema_that_refers_to_itself_ends():
    with pytest.raises(BadArguments):
        bind({"type": "array", "items": {"$ref": "#/properties/x"}}, [[["1"]]])
