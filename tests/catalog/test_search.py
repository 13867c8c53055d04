import subprocess
import sys
from pathlib import Path

import pytest

from bench.catalogs import listings
from tests.catalog.build import SKILL, STR, catalog, nested, policy, record, spec
from tests.search_model import SEMANTIC, default_model
from toolcell.catalog import Catalog, search
from toolcell.catalog.embedding import load_model

TOOLS = (
    spec("create_directory", description="Create a directory."),
    spec("send_email", {"to": STR}, description="Send an email."),
    spec("get_forecast", description="The weather for the next days."),
    spec("refund", description="Pay an order back."),
)


@pytest.fixture
def semantic():
    default_model()
    return SEMANTIC


@pytest.fixture(params=["words", pytest.param("semantic", marks=pytest.mark.search)])
def either(request):
    return request.getfixturevalue("semantic") if request.param == "semantic" else ""


def found(tools, query):
    return [entry.name for entry in tools.entries(query)]


def python(code):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip()


@pytest.mark.parametrize(
    "parameter",
    [
        {"enum": ["open", "chargedBack", 3, None]},
        {"const": "charged_back"},
        {"description": "Only those that were charged back."},
        {"type": "array", "items": {"$ref": "#/$defs/state"}},
        {"anyOf": [{"$ref": "#/$defs/state"}, {"type": "null"}]},
    ],
)
def test_allowed_values_and_notes_are_searched(either, parameter):
    schema = record({"state": parameter}) | {"$defs": {"state": {"enum": ["charged_back"]}}}
    assert found(catalog(*TOOLS, spec("rows", schema=schema), top=either), "charged")[0] == "rows"


def test_the_note_of_a_bound_parameter_is_not_searched():
    tool = spec("rows", {"org": {"description": "The secret tenant."}})
    bound = 'read = ["*"]\nbind_arguments = { org = "tenant" }'
    assert found(catalog(tool), "secret") == ["rows"]
    assert found(catalog(tool, rules=bound), "secret") == []


@pytest.mark.parametrize(
    "parameter",
    [
        True,
        {"description": 3, "enum": "abc", "anyOf": {}, "items": [1]},
        {"items": {"$ref": "#/properties/x"}},
        {"description": "\0\ud800 " * 9999, "enum": ["a" * 9999] * 999},
        nested(50, lambda inner: {"anyOf": [inner, inner]}, STR),
    ],
    ids=["true", "wrong types", "recursive", "large", "doubling"],
)
def test_an_odd_schema_is_still_found(either, parameter):
    tools = catalog(*TOOLS, spec("rows", {"x": parameter}), top=either)
    assert found(tools, "the rows \ud800")[0] == "rows"


@pytest.mark.parametrize("query", ["get", "s.get", "mcp.s.get", " Get "])
def test_an_exact_name_comes_first(either, query):
    plain = spec("get", description="Water the plants in the garden. " * 20)
    tools = catalog(plain, spec("get_get", description="Get. s.get, mcp.s.get."), top=either)
    assert found(tools, query)[:2] == ["get", "get_get"]


def test_of_names_that_differ_in_style_the_one_asked_for_comes_first(either):
    tools = catalog(spec("getOrder"), spec("get_order"), top=either)
    assert [found(tools, name)[0] for name in ("getOrder", "get_order")] == [
        "getOrder",
        "get_order",
    ]


@pytest.mark.parametrize("query", ["zebra", "?!"])
def test_nonsense_matches_nothing(either, query):
    assert catalog(*TOOLS[:2], top=either).search(query).startswith("No tool matches.")


def test_an_empty_catalog_matches_nothing(either):
    assert found(catalog(top=either), "anything") == []


def test_word_search_imports_no_library_of_the_extra():
    code = """
import sys, toolcell.cli, toolcell.http.server
from tests.catalog.build import catalog, spec
print(catalog(spec("get")).search("get"), {"numpy", "onnxruntime", "tokenizers"} & {*sys.modules})
"""
    assert python(code) == "mcp.s.get() set()"


@pytest.mark.search
def test_search_by_meaning_imports_no_hub_client_and_sends_no_telemetry(semantic):
    code = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def on_import(event, args):
    if event == "import" and args[0] in ("onnxruntime", "huggingface_hub"):
        print(args[0], os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.addaudithook(on_import)
from tests.catalog.build import catalog, spec
catalog(spec("get"), top={semantic!r}).search("get")
"""
    assert python(code) == "onnxruntime 1"


@pytest.mark.search
@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("new folder", "create_directory"),
        ("will it rain", "get_forecast"),
        ("reimburse the buyer", "refund"),
        ("outstanding bills", "overdue"),
    ],
)
def test_a_tool_is_found_by_meaning_alone(semantic, query, best):
    assert best not in found(catalog(*TOOLS, skills=[SKILL]), query)
    assert found(catalog(*TOOLS, skills=[SKILL], top=semantic), query)[0] == best


@pytest.mark.search
def test_a_tool_that_the_caller_may_not_use_is_not_found(semantic):
    rules = 'read = ["get_*"]\nwrite = ["refund"]'
    assert "refund" in found(catalog(*TOOLS, top=semantic, rules=rules), "money back")
    tools = catalog(*TOOLS, top=semantic, rules=rules, read_only=True)
    assert found(tools, "money back, email and weather") == ["get_forecast"]


@pytest.mark.search
def test_a_rebuilt_catalog_embeds_only_its_new_tools(semantic):
    servers = listings(40)
    rules = policy(*servers, top=semantic)
    cache = load_model(rules)._cached_vector
    Catalog(rules, servers).search("orders")
    before = cache.cache_info()
    wider = Catalog(rules, servers).with_client([spec("ring_bell", {"loud": STR})])
    assert found(wider, "make a chime")[0] == "ring_bell"
    assert cache.cache_info().misses == before.misses + 2
    assert before.maxsize > 2 * search._MAX_EMBEDDED


@pytest.mark.search
def test_tools_past_the_limit_are_found_by_words(semantic, monkeypatch):
    monkeypatch.setattr(search, "_MAX_EMBEDDED", 2)
    tools = catalog(*TOOLS, top=semantic)
    assert found(tools, "new folder") == ["create_directory", "get_forecast"]
    assert "send_email" in found(tools, "email the weather")
