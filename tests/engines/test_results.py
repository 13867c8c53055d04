"""What a script gives back, and what it is told when it fails. On both engines."""

from datetime import UTC, datetime

import pytest

NOW = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
UNFORGIVEN = "try:\n    unknown\nexcept NameError:\n    pass\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from decimal import Decimal\n{'a': Decimal('1.50')}", {"a": "1.50"}),
        ("from datetime import date\n[date(2026, 1, 2)]", ["2026-01-02"]),
        ("from datetime import date\n{date(2026, 1, 2): 1}", {"2026-01-02": 1}),
        ("(1, {3, 2})", [1, [2, 3]]),
        ("from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\nP(1)", {"x": 1}),
        ("10**30", 10**30),
        ("return 0", 0),
        ("inputs['day']", "monday"),
    ],
)
async def test_a_result_becomes_json(run, code, expected):
    result = await run(code, inputs={"day": "monday"})
    assert (result.error, result.result) == (None, expected)


@pytest.mark.parametrize(
    "code",
    [
        "float('nan')",
        "x = []\nx.append(x)\nx",
        "lambda: 1",
        "{(1, 2): 3}",
        "x = []\nfor _ in range(150):\n    x = [x]\nx",
    ],
)
async def test_a_result_that_is_not_json_is_a_clear_error(run, code):
    assert (await run(code)).error.kind == "contract"


@pytest.mark.parametrize(
    ("code", "kind"), [("x = 1", "no_output"), ("def main():\n    print(1)", "never_called")]
)
async def test_a_silent_script_gets_a_warning(run, code, kind):
    result = await run(code)
    assert (result.status, [warning.kind for warning in result.warnings]) == ("ok", [kind])


async def test_a_syntax_error_names_its_line_and_runs_nothing(run):
    result = await run("```python\nprint(1)\nawait add(1, 2\n```")
    assert (result.error.kind, result.stdout, result.calls) == ("syntax", "", [])
    assert result.error.line in (3, 4)


async def test_a_traceback_shows_only_the_script(run):
    result = await run("print('a')\nasync def f():\n    return (await add(1, 1)) / 0\nawait f()")
    assert (result.stdout, result.error.kind, result.error.line) == ("a\n", "exception", 3)
    assert "ZeroDivisionError" in result.error.message
    assert "return (await add(1, 1)) / 0" in result.stderr
    assert not any(ours in result.stderr for ours in ("_tc_", "_cell", "asyncio", ".py"))


async def test_a_key_error_shows_the_shape_without_values(run):
    error = (await run("order = get_order('A-77')\norder['amount']")).error
    assert error.line == 2
    assert "total" in error.hint
    assert "120.50" not in error.hint
    assert "A-77" not in error.hint


@pytest.mark.parametrize(
    ("code", "hinted"),
    [
        ("mcp.shop.get_ordr('1')", "get_order"),
        ("get_ordr('1')", "get_order"),
        ("get_order(order='1')", "order_id"),
        ("add(1, 'two')", "add(a: int, b: int)"),
    ],
)
async def test_a_near_miss_gets_a_hint(run, code, hinted):
    result = await run(code)
    assert result.error.line == 1
    assert hinted in f"{result.error.message} {result.error.hint}"
    assert result.usage.bytes_read == 0


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("len(order)", "Define order in this script: nothing is kept between runs."),
        ("shop.append(1)", "Define shop in this script: nothing is kept between runs."),
        (UNFORGIVEN + "shop.add(1, 2)", "Did you mean mcp.shop?"),
        (UNFORGIVEN + "math.floor(1.5)", "Add: import math"),
        (UNFORGIVEN + "datetime.now()", "Add: from datetime import datetime"),
        (UNFORGIVEN + "datetime.date.today()", "Add: import datetime"),
        (UNFORGIVEN + "Decimal('1')", "Add: from decimal import Decimal"),
        (UNFORGIVEN + "x = null", "Did you mean None?"),
        ("try:\n    fail()\nexcept MCPError:\n    pass", "A failed tool call raises ToolError."),
        ("import shop", "Its tools need no import: call mcp.shop.TOOL(...)."),
        ("from shop import add", "Its tools need no import: call mcp.shop.TOOL(...)."),
        ("a, b = asyncio.gather(add(1, 2), add(1, 2))", "Put await before asyncio.gather"),
        ("asyncio.gather(add(1, 2))[0]", "Put await before asyncio.gather"),
        ("len(asyncio.gather(add(1, 2)))", "Put await before asyncio.gather"),
    ],
)
async def test_a_hint_names_the_likely_cause(run, code, hint):
    error = (await run(code)).error
    assert (error.hint or error.message).startswith(hint)


async def test_a_script_cannot_claim_a_denial(run):
    assert (await run("raise ToolDenied('by policy')")).error.kind == "tool"


@pytest.mark.parametrize(
    ("code", "fits"),
    [
        ("{'n': 1}", True),
        ("print('{\"n\": 1}')", True),
        ("{'n': 'x'}", False),
        ("print(1, 2)", False),
    ],
)
async def test_output_schema(run, code, fits):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    result = await run(code, output_schema=schema)
    assert result.result == ({"n": 1} if fits else None)
    assert fits or result.error.kind == "contract"


async def test_the_clock_moves_only_on_sleeps(run):
    code = """
import time
from datetime import datetime, timezone
a = datetime.now(timezone.utc)
sum(range(100000))
b = datetime.now(timezone.utc)
time.sleep(0.02)
await asyncio.sleep(0.03)
[a, b, round((datetime.now(timezone.utc) - a).total_seconds(), 4)]
"""
    assert (await run(code, now=NOW)).result == [NOW.isoformat(), NOW.isoformat(), 0.05]


async def test_randomness_comes_from_the_seed(run):
    code = "import random\nrandom.random()"
    values = [(await run(code, seed=seed)).result for seed in (1, 1, 2, None, None)]
    assert values[0] == values[1]
    assert len(set(values)) == 4


async def test_a_run_leaves_nothing_for_the_next(run):
    await run("left = 1\ninputs['left'] = 1")
    assert (await run("inputs")).result == {}
    assert "NameError" in (await run("left")).error.message


@pytest.mark.parametrize("code", ["open('/etc/hostname').read()", "open('x', 'w').write('1')"])
async def test_there_are_no_files(run, code):
    assert (await run(code)).status == "error"


async def test_a_variable_may_have_a_builtins_name(run):
    for name in ("id", "type", "max", "dir", "input", "filter", "hash", "license", "format"):
        result = await run(f"[[{name} for _ in 'a'] for {name} in (1, 2)]")
        assert (result.error, result.result) == (None, [[1], [2]])
    code = "seen = []\nfor n in (1, 2):\n    if n == 2:\n        seen.append(id)\n    id = 5\nseen"
    assert (await run(code)).result == [5]
