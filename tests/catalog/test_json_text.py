import pytest

from tests.catalog.build import STR, record, tool
from toolcell.catalog import BadArguments

VALUE, TEXT = {"é": [1, None]}, '{"é":[1,null]}'
JSON = STR | {"contentMediaType": "application/json"}


def sent(name, schema, value):
    return tool({name: schema}).arguments([], {name: value})[name]


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("body", JSON),
        ("body", STR | {"contentMediaType": "application/geo+json; charset=utf-8"}),
        ("body", STR | {"format": "json"}),
        ("filterJson", STR),
        ("json_body", STR),
        ("body", STR | {"description": "A JSON-encoded filter."}),
        ("body", {"anyOf": [STR, {"type": "null"}], "description": "The filter, as JSON."}),
    ],
)
def test_a_string_that_takes_json_gets_a_dict_or_a_list_as_text(name, schema):
    assert [sent(name, schema, value) for value in (VALUE, [], TEXT)] == [TEXT, "[]", TEXT]


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("body", STR),
        ("json_path", STR),
        ("body_json", {"type": "integer"}),
        ("body_json", JSON | {"maxLength": 5}),
        ("body_json", STR | {"contentMediaType": "text/csv"}),
        ("path", STR | {"description": "A JSON file, such as data.json."}),
        ("query", STR | {"description": "A JSONPath, not JSON."}),
        ("text", STR | {"description": "Plain text. Do not pass JSON."}),
        ("config", STR | {"description": "Path to a JSON config file"}),
        ("query", STR | {"description": "Search query. Results are returned as JSON"}),
        ("output", STR | {"description": "JSON or CSV.", "enum": ["json", "csv"]}),
    ],
)
def test_any_other_parameter_refuses_it(name, schema):
    with pytest.raises(BadArguments, match=name):
        sent(name, schema, VALUE)


def test_at_any_depth_but_not_where_a_dict_is_welcome():
    either = {"type": ["string", "object"], "description": "JSON"}
    schema = {"type": "array", "items": record({"rows": JSON, "either": either})}
    given = [{"rows": VALUE, "either": VALUE}]
    assert sent("batch", schema, given) == [{"rows": TEXT, "either": VALUE}]


def test_a_lone_dict_is_the_keywords_only_if_it_names_parameters():
    takes_json = tool({"body": JSON})
    assert takes_json.arguments([VALUE], {}) == {"body": TEXT}
    assert takes_json.arguments([{"body": VALUE}], {}) == {"body": TEXT}
    with pytest.raises(BadArguments, match="has no parameter"):
        tool({"body": STR}).arguments([VALUE], {})


def test_a_misspelt_keyword_in_a_lone_dict_is_not_sent_as_json():
    with pytest.raises(BadArguments, match="did you mean 'body'"):
        tool({"body": JSON, "title": STR}).arguments([{"title": "a", "bdy": "{}"}], {})
