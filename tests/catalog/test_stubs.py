import ast
import contextlib
import re
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.catalog.build import INT, SKILL, STR, catalog, doubling, nested, record, spec
from toolcell.catalog import BadArguments
from toolcell.catalog.paging import inspect_result

NASTY = "x\"\"\"'''\\\nimport os\r\x1b[2J\0\u2028\u202e\ud800"
HOSTILE = {
    "text": spec(
        NASTY,
        {NASTY: {"enum": [NASTY], "default": NASTY, "description": NASTY}},
        description=NASTY,
        output_schema=record({NASTY: STR, "b": STR}),
    ),
    "long": spec("long", {"p" * 10**6: STR}, description="word " * 10**6),
    "long name": spec("n" * 10**6),
    "wide": spec("wide", {f"p{n}": STR for n in range(50_000)}),
    "deep": spec("deep", schema=nested(5000, lambda inner: record({"x": inner}), STR)),
    "loop": spec("loop", {"x": {"$ref": "#/properties/x"}}),
    "broken": spec("broken", schema={"properties": {"x": {"type": [[]]}}, "required": [{}, 1]}),
    "duplicate": spec("good", {"other": STR}),
    **{
        keyword: spec(keyword, schema=doubling(keyword, 60), output_schema=doubling(keyword, 60))
        for keyword in ("allOf", "anyOf", "oneOf", "properties")
    },
}


def survives(hostile):
    tools = catalog(spec("good", {"id": INT}, ["id"], description="Fine."), hostile)
    assert tools.resolve("bare", "good").arguments([1], {}) == {"id": 1}
    assert "mcp.s.good(id: int) # Fine." in tools.instructions().splitlines()
    lines = [line for line in tools.reference().splitlines() if not re.match(r"\w+ = {", line)]
    assert len(lines) == len(tools.tools)
    assert tools.search("fine").startswith("mcp.s.good(")
    assert len(tools.digest) == 64
    msgspec.json.encode(tools.entries())
    texts = [tools.instructions()]
    for tool in tools.tools:
        texts.append(tools.describe(f"s.{tool.name}"))
        inspect_result(tool, {}, b'{"items":[1],"next_cursor":"a"}')
        with contextlib.suppress(BadArguments):
            tool.arguments([{"x": 1}], {})
    assert all(len(text) < 15_000 for text in texts)
    assert "".join([*texts, tools.stubs()]).replace("\n", "").isprintable()
    compile(tools.stubs(), "tools.pyi", "exec")
    assert not any(isinstance(node, ast.Import) for node in ast.walk(ast.parse(tools.stubs())))


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_tool_stays_text_and_harms_no_other(kind):
    survives(HOSTILE[kind])


KEYWORDS = """type properties required items enum const anyOf allOf oneOf $ref $defs default format
    additionalProperties pattern patternProperties description prefixItems nullable cursor page x"""
WORDS = st.sampled_from(["object", "array", "string", "null", "#", "#/properties/x", "x"])
JSON = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text(max_size=6), JSON, JSON)
def test_any_name_and_schema(name, first, second):
    root = second if isinstance(second, dict) else {}
    survives(spec(name, schema=record({"x": first, name: second}) | root, output_schema=root))


def test_stubs_type_check_and_catch_a_wrong_call(tmp_path):
    order = record({"id": INT, "from": {"enum": ["web", "shop"]}}, ["id"])
    awkward = {"self": STR, "list": {"items": STR}, "a-b": INT, "a.b": INT, "more": INT}
    shadows = ("list", "str", "Any", "Literal", "_T0", "_T1", "import", "get_run", "toolcell")
    tools = catalog(
        spec("get", {"note": STR, "id": INT}, ["id"], output_schema=order),
        *(spec(name, awkward) for name in shadows),
        *HOSTILE.values(),
        skills=[SKILL],
    )
    (tmp_path / "tools.pyi").write_text(tools.stubs(), encoding="utf-8")
    (tmp_path / "script.py").write_text(
        "from tools import actions, get, mcp, skills\n"
        'n: int = mcp.s.get(id=1)["id"] + get("a", id=1)["id"]\n'
        'actions.list(self="a", list=["b"])\n'
        "skills.overdue(3)\n"
        'mcp.s.get(id="1")\n'
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "script.py"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [line.split(": ")[0] for line in found.splitlines()] == ["script.py:5"], found
