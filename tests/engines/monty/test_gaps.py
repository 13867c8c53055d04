"""A gap in Monty is refused or warned of, and never passes in silence."""

import builtins
import sys

import pytest
from pydantic_monty import Monty, MontyError

from tests.fuzz.oracles.runs import LISTED_GAPS, listed_gap
from toolcell import Request
from toolcell.engines.monty.gaps import BUNDLED, MISSING_BUILTINS

NEWER = {"PythonFinalizationError"}


@pytest.mark.parametrize(
    ("code", "feature"),
    [
        ("import enum", "enum"),
        ("from urllib.parse import quote", "urllib.parse"),
        ("from collections import OrderedDict", "collections.OrderedDict"),
        ("import heapq as h; h.heappush([], 1)", "heapq.heappush"),
        ("asyncio.Queue()", "asyncio.Queue"),
        ("vars(1)", "vars"),
        ("def f(): yield", "yield"),
        ("x = 1; del x", "del"),
        ("class A: __len__ = 1\nclass B:\n    def __bool__(self): return False", "__bool__"),
        ("asyncio.create_task(echo(1)).cancel()", "cancelling"),
        ("any(refund(n) for n in (1, 2))", "generator expression"),
        ("for _ in (mcp.shop.refund(n) for n in (1, 2)): break", "generator expression"),
        ("def f(n): return refund(n)\ndef g(n): f(n)\nzip((g(n) for n in 'ab'), 'a')", "generator"),
        ("pay = refund; later = (pay(n) for n in (1, 2))", "generator expression"),
        ("shop = mcp.shop; later = (shop.refund(n) for n in (1, 2))", "generator expression"),
        ("from mcp import shop; later = (shop.refund(n) for n in (1, 2))", "generator expression"),
        ("from mcp.shop import refund as r; later = (r(n) for n in (1, 2))", "generator"),
        ("later = (getattr(mcp.shop, name)() for name in inputs)", "generator expression"),
        ("later = (call_tool(name) for name in inputs)", "generator expression"),
    ],
)
async def test_a_known_gap_is_refused_before_any_call(monty, code, feature):
    ran = await monty(f"echo(1)\n{code}")
    assert (ran.failure.kind, ran.host.calls) == ("unsupported", [])
    assert feature in ran.failure.message
    assert "Wasm" in ran.failure.message
    assert 2 <= ran.failure.line <= 2 + code.count("\n")


@pytest.mark.parametrize(
    "code",
    [
        "try: gap()\nexcept Exception: pass",
        "try: gap()\nexcept: pass",
        "import contextlib\nwith contextlib.suppress(AttributeError): gap()",
        "async def f(): gap()\nawait asyncio.gather(f(), return_exceptions=True)",
        "def k(x):\n    try: gap()\n    except Exception: return x\nlist(map(k, [1]))",
        "def k(x):\n    try: gap()\n    except Exception: return x\nxs = [1]; xs.sort(key=k)",
    ],
)
async def test_a_gap_met_while_running_cannot_be_swallowed(monty, code):
    ran = await monty(f"def gap(): 'a'.format_map({{}})\n{code}\nrefund(1)")
    assert (ran.failure.kind, ran.host.calls) == ("unsupported", [])
    assert "str.format_map" in ran.failure.message


async def test_a_gap_in_a_skill_names_the_skill(monty):
    ran = await monty("echo(1)\nskills.odd()", skills={"odd": "import enum\ndef odd(): pass"})
    assert (ran.failure.kind, ran.host.calls) == ("unsupported", [])
    assert "skill odd" in ran.failure.message


@pytest.mark.parametrize(
    "code",
    [
        "list(refund(n) for n in (1, 2))",
        "sum(refund(n) for n in (1, 2))",
        "await asyncio.gather(*(refund(n) for n in (1, 2)))",
        "','.join(str(refund(n)) for n in (1, 2))",
        "a, b = (refund(n) for n in (1, 2))",
        "def f(n): return refund(n)\nany(f(n) for n in (0, 1, 2))",
    ],
)
async def test_a_generator_that_makes_no_extra_write_runs(monty, code):
    ran = await monty(code)
    assert (ran.failure, ran.warned, len(ran.host.calls)) == (None, [], 2)


@pytest.mark.parametrize(
    "code",
    [
        "later = (echo(n) for n in (1, 2))\nnext(later)",
        "import re\nre.findall(r'\\d', '1', re.ASCII)",
        "import re\nre.findall(r'(?a)\\d', '1')",
        "rows = paginate(pages)\nnext(rows)",
        "try: {}[5]\nexcept KeyError as e: print(e)",
    ],
)
async def test_a_difference_that_remains_gives_a_warning(monty, code):
    ran = await monty(code)
    assert (ran.failure, ran.warned) == (None, ["engine_difference"])


async def test_a_coroutine_that_cannot_be_cancelled_does_not_go_on(monty):
    ran = await monty(
        "async def f():\n    await asyncio.sleep(2)\n    refund(1)\n"
        "try: await asyncio.wait_for(f(), 1)\nexcept TimeoutError: await asyncio.sleep(5)"
    )
    assert (ran.failure.kind, ran.host.calls) == ("unsupported", [])


def test_the_lists_of_gaps_are_true_of_the_installed_monty():
    with Monty() as pool, pool.checkout(limits={"max_suspensions": 10_000}) as session:

        def works(code):
            try:
                session.feed_run(code)
            except MontyError:
                return False
            return True

        names = {name for name in dir(builtins) if not name.startswith(("_", "@"))}
        lacking = {name for name in names | MISSING_BUILTINS if not works(name)}
        modules = {name for name in sys.stdlib_module_names | BUNDLED if works(f"import {name}")}
    assert lacking >= MISSING_BUILTINS
    assert lacking - MISSING_BUILTINS <= {"copyright", "credits", "license", "super", *NEWER}
    assert modules - {"__future__"} == BUNDLED


@pytest.mark.parametrize("code", ["span * 1.5", "1.5 * span", "span / 1.5", "span *= 1.5"])
async def test_scaling_a_duration_by_a_float_is_a_gap(monty, code):
    ran = await monty(f"from datetime import timedelta\nspan = timedelta(1)\n{code}")
    assert (ran.failure.kind, ran.failure.line) == ("unsupported", 3)


@pytest.mark.parametrize(
    ("code", "gap"),
    [
        ("from datetime import timedelta\ntimedelta(1) * 1.5", LISTED_GAPS[0]),
        ("g = (x for x in [1])\nprint(1)", LISTED_GAPS[1]),
        ("try:\n    {}[5]\nexcept KeyError as error:\n    print(error)", LISTED_GAPS[2]),
        ("import enum", None),
        ("g = (x for x in [1])\n1 / 0", None),
    ],
)
async def test_the_differential_fuzzer_excuses_only_listed_gaps(cell, code, gap):
    assert listed_gap(await cell.execute(Request(code=code, engine="monty"))) == gap
