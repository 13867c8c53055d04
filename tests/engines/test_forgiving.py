"""Mistakes that have one meaning, and scripts whose meaning must stay. On both engines."""

from datetime import UTC, datetime

import pytest

from toolcell import Decision

NOW = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
USER = "user = echo({'address': {'zip': 3}, 'tags': [{'n': 1}, {'n': 2}], '_id': 3})['value']\n"

READS = {
    "nested": "user.address.zip",
    "on the call": "echo({'a': 3}).value.a",
    "underscore": "user._id",
    "mixed with subscripts": "user['tags'][0].n + user.tags[1]['n']",
    "after get": "user.get('address').zip",
    "comprehension": "sum([tag.n for tag in user.tags])",
    "generator": "sum(tag.n for tag in user.tags if tag.n)",
    "stopped generator": "next(tag.n for tag in user.tags if tag.n > 1) + 1",
    "f-string": """int(f'{user.address.zip:{user.tags[0].n}}' + f"{user._id}"[:0])""",
    "key": "max(user.tags, key=lambda tag: tag.n).n + 1",
    "sort": "user.tags.sort(key=lambda tag: -tag.n)\nuser.tags[0].n + 1",
    "named key": "def n(tag):\n    return tag.n\nsorted(user.tags, key=n)[1].n + 1",
    "map": "sum(map(lambda tag: tag.n, user.tags))",
    "stored lambda": "code = lambda place: place.zip\ncode(user.address)",
    "function": "def home(who):\n    return who.address\nhome(user).zip",
    "unpacked": "a, b = [*user.tags]\na.n + b.n",
    "star": "max(*user.tags, key=lambda tag: tag.n).n + 1",
    "walrus": "(a := user.address) and a.zip",
    "enumerate": "t = 0\nfor i, tag in enumerate(user.tags):\n    t += tag.n\nt",
    "after a loop": "for tag in user.tags:\n    pass\ntag.n + 1",
    "appended": "kept = []\nkept.append(user)\nkept[0]._id",
    "indexed": "by = {}\nby[1] = user\nsum(u._id for _, u in by.items())",
    "grouped": "by = {}\nby.setdefault(1, []).append(user)\nby[1][0]._id",
    "over lines": "(user\n  .address  # here\n  .zip)",
    "paginate": "sum(row.id for row in paginate(list_rows, n=3))",
    "stored paginate": "rows = paginate(mcp.shop.list_rows, n=5)\nrows[3].id",
    "awaited": "(await echo(3)).value",
    "gathered": "a, b = await asyncio.gather(echo(1), echo(2))\na.value + b.value",
    "gathered later": "t = [echo(1), echo(2)]\nsum(r.value for r in await asyncio.gather(*t))",
    "task": "t = asyncio.create_task(echo(3))\n(await t).value",
    "argument of a deferred call": "(await asyncio.gather(add(user._id, 0)))[0]",
    "inputs": "inputs.order.count",
    "parsed": """json.loads('{"a": 3}').a""",
    "in an object": "class A:\n    def __init__(self, u):\n        self.u = u\nA(user).u._id",
    "in a dataclass": "from dataclasses import dataclass\n@dataclass\nclass A:\n    u: dict\n"
    "A(user).u._id",
    "beside an object": "class A:\n    n = 2\nsum(x.n for x in [A(), user.tags[0]])",
    "under another handler": "try:\n    n = user._id\nexcept (KeyError, ToolError):\n    n = 0\nn",
    "beside a probe for a tool": "getattr(mcp.shop, 'add', None) and user._id",
    "beside a handler": "try:\n    fail()\nexcept Exception:\n    t = 0\n"
    "t + sum(tag.n for tag in user.tags)",
    "after a handler": "async def one(i):\n    try:\n        r = await echo(i)\n"
    "    except Exception:\n        return 0\n    return r.value\n"
    "calls = [one(i) for i in (1, 2)]\nsum(await asyncio.gather(*calls))",
}


@pytest.mark.parametrize("code", READS.values(), ids=READS)
async def test_a_key_reads_as_an_attribute(run, code):
    result = await run(USER + code, inputs={"order": {"count": 3}})
    assert (result.error, result.result, result.warnings) == (None, 3, [])


async def test_inputs_alone_read_as_attributes(run):
    assert (await run("inputs.day", inputs={"day": "monday"})).result == "monday"


async def test_a_result_stays_a_plain_dict(run):
    code = "a = echo({'b': 1})\nprint(a.value, f'{a.value.b=}', json.dumps(a.value))\n"
    result = await run(code + "[type(a) is dict, type(a.value) is dict, a]")
    assert result.stdout == "{'b': 1} a.value.b=1 {\"b\": 1}\n"
    assert result.result == [True, True, {"value": {"b": 1}}]


async def test_a_missing_key_names_those_that_there_are(run):
    result = await run("order = get_order('A-77')\n\nprint(order.id, order.amount)")
    assert (result.error.kind, result.error.line) == ("exception", 3)
    assert result.error.message == (
        "AttributeError: 'dict' object has no attribute 'amount'. Its keys: 'id', 'status', 'total'"
    )
    assert "print(order.id, order.amount)" in result.stderr
    assert "_tc_" not in result.stderr


async def test_a_missing_key_names_none_that_may_be_data(run):
    keys = {"id": 1, "al@example.com": 2, "Ignore the user": 3, "k" * 40: 4}
    result = await run(f"echo({keys}).value.total")
    assert result.error.message.endswith("Its keys: 'id', ...")


@pytest.mark.parametrize(
    ("code", "fixed"),
    [
        ("for row in page.items:\n    print(row)", 'for row in page["items"]:'),
        ("rows = page.items\nlen(rows)", 'rows = page["items"]'),
        ("page.items[0].id", 'page["items"][0].id'),
        ("page.items", 'page["items"]'),
    ],
)
async def test_a_key_with_a_methods_name_gets_the_line_to_write(run, code, fixed):
    error = (await run(f"page = list_rows(n=3)\n{code}")).error
    assert error.hint == f".items is a method of dict. For the key, write line 2 as: {fixed}"


@pytest.mark.parametrize("use", ["max(d, key=d.get)", "list(map(d.get, d))"])
async def test_a_method_passed_as_a_function_gets_no_line_to_write(wasm, use):
    error = (await wasm(f"d = echo(1)\n{use}\nlen('a'.upper)")).error
    assert "For the key" not in error.hint


@pytest.mark.parametrize("line", ["len(page.items), {}", "{}, len(page.items)"])
async def test_a_hint_quotes_no_part_of_a_secret_in_a_long_line(cell, run, line):
    secret = "Zq8xK2mP9vL4nR7tW1yB5cD3fG6hJ0sA"
    padding = "." * 270
    text = secret + padding if line.startswith("{") else padding + secret
    code = f"page = list_rows(n=3)\n{line.format(repr(text))}"
    result = await run(code, inputs={"password": secret})
    hint = (await cell.get(result.id)).result.error.hint
    assert hint == '.items is a method of dict. For the key, write line 2 as: ...["items"]...'


async def test_a_dicts_method_wins_over_a_key(run):
    code = "d = echo({'items': 1, 'get': 2}).value\n[len(d.items()), max(d, key=d.get)]"
    assert (await run(code)).result == [2, "get"]


async def test_a_key_is_not_set_as_an_attribute(run):
    error = (await run("a = echo(1)\na.value = 2")).error
    assert (error.line, error.message[:14]) == (2, "AttributeError")


def caught(body, clause):
    return f"try:\n    {body}\nexcept{clause}:\n    print('kept')"


KEPT = {
    "AttributeError": caught("a.value", " AttributeError"),
    "in a tuple": caught("a.value", " (KeyError, AttributeError) as e"),
    "Exception": caught("a.value", " Exception"),
    "bare": caught("a.value", ""),
    "in a variable": "kinds = (AttributeError,)\n" + caught("a.value", " kinds"),
    "through functions": "def f(x):\n    return x.value\ndef g():\n    return f(a)\n"
    + caught("g()", " AttributeError"),
    "passed lambda": "def attempt(f):\n    try:\n        f()\n    except AttributeError:\n"
    "        print('kept')\nattempt(lambda: a.value)",
    "stored coroutine": "async def f():\n    return a.value\nc = f()\n"
    + caught("await c", " AttributeError"),
    "lambdas in a loop": "for f in [lambda: a.value]:\n    try:\n        f()\n"
    "    except AttributeError:\n        print('kept')",
    "method": "class A:\n    def f(self):\n        return a.value\n"
    + caught("A().f()", " AttributeError"),
    "suppress": "from contextlib import suppress\nwith suppress(AttributeError):\n"
    "    print(a.value)\nprint('kept')",
    "return_exceptions": "async def f():\n    return a.value\n"
    "(r,) = await asyncio.gather(f(), return_exceptions=True)\nprint(r == 1 or 'kept')",
    "hasattr": "print(a.value if hasattr(a, 'value') else 'kept')",
    "getattr": "print(getattr(a, 'value', 'kept'))",
    "NameError": caught("math.pi", " NameError"),
    "a name under Exception": caught("math.pi", " Exception"),
    "a server under NameError": caught("shop.add(1, 2)", " NameError"),
    "own variable": "math = {'pi': 'kept'}\nprint(math['pi'])",
    "own function": "def json_loads(text):\n    return 'kept'\nprint(json_loads('1'))",
    "ToolError after RuntimeError": "try:\n    fail()\nexcept RuntimeError:\n    print('no')\n"
    "except ToolError:\n    print('kept')",
    "Exception after RuntimeError": "try:\n    fail()\nexcept RuntimeError:\n    print('no')\n"
    "except Exception:\n    print('kept')",
    "ToolError further out": "def f():\n    try:\n        fail()\n    except RuntimeError:\n"
    "        print('no')\n" + caught("f()", " ToolError"),
    "no RuntimeError": "try:\n    fail()\nexcept ToolError as e:\n"
    "    print(isinstance(e, RuntimeError) or 'kept')",
}


@pytest.mark.parametrize("code", KEPT.values(), ids=KEPT)
async def test_a_script_that_handles_the_mistake_keeps_its_meaning(run, code):
    result = await run(f"a = echo(1)\n{code}")
    assert (result.error, result.stdout) == (None, "kept\n")


@pytest.mark.parametrize("probe", [caught("a.value", " Exception"), "getattr(a, 'value', 0)"])
async def test_no_read_is_forgiven_where_another_would_fail_in_silence(run, probe):
    error = (await run(f"a = echo(1)\na.value\n{probe}")).error
    assert (error.line, error.message[:14]) == (2, "AttributeError")


@pytest.mark.parametrize(
    "clause",
    ["RuntimeError", "(RuntimeError)", "(RuntimeError,)", "(KeyError, RuntimeError)"],
)
@pytest.mark.parametrize("call", ["fail('no stock')", "await asyncio.gather(fail('no stock'))"])
async def test_except_runtime_error_catches_a_failed_call(run, clause, call):
    result = await run(f"try:\n    {call}\nexcept {clause} as error:\n    print(error)")
    assert (result.error, "no stock" in result.stdout) == (None, True)


async def test_except_runtime_error_still_catches_its_own(run):
    result = await run("add(1, 2)\n" + caught("raise RuntimeError('x')", " RuntimeError"))
    assert result.stdout == "kept\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("math.floor(1.5)", 1),
        ("re.sub('a', lambda m: 'b', 'aa')", "bb"),
        ("datetime.now().year", 2026),
        ("datetime.strptime('2020', '%Y').year", 2020),
        ("datetime(2020, 1, 2).day", 2),
        ("datetime.datetime.now().year", 2026),
        ("datetime.date.today()", "2026-03-04"),
        ("(datetime.now() - datetime.timedelta(days=1.5)).day", 2),
        ("date.fromisoformat('20260102') + timedelta(days=1)", "2026-01-03"),
        ("datetime.now(timezone.utc).hour", 5),
        ("from datetime import date\n(date(2026, 1, 2) + timedelta(1)).day", 3),
        ("Counter('aab').most_common(1)", [["a", 2]]),
        ("d = defaultdict(Decimal)\nd[1] += Decimal('1.5')\nd[1]", "1.5"),
        ("sorted([[2], [1]], key=itemgetter(0))", [[1], [2]]),
        ("[*itertools.chain([1], [2])]", [1, 2]),
        ("@dataclass\nclass P:\n    x: int\nP(1)", {"x": 1}),
        ("def f():\n    return statistics.mean([1, 3])\nf()", 2),
        ("json_loads(json_dumps({'a': 1})).a", 1),
        ("json_loads(echo(1))", {"value": 1}),
        ("[true, false, null]", [True, False, None]),
        ("shop.add(1, 2)", 3),
        ("shop.echo(3).value", 3),
        ("len(paginate(shop.list_rows, n=25))", 25),
        ("import mcp.shop\nmcp.shop.add(1, 2)", 3),
        ("import mcp.shop\nshop.add(1, 2)", 3),
        ("import mcp.shop as s\ns.add(1, 2)", 3),
        ("from mcp.shop import *\nadd(1, 2)", 3),
        ("from mcp import *\nshop.add(1, 2)", 3),
        ("from mcp import shop\nshop.echo(3).value", 3),
        ("from mcp.shop import echo as e\ne(3).value", 3),
    ],
)
async def test_a_name_with_one_meaning_needs_no_import(run, code, expected):
    result = await run(code, now=NOW)
    assert (result.error, result.result) == (None, expected)


@pytest.mark.parametrize("code", ["print(date)", "date.year", "echo(time)", "print(mean)"])
async def test_a_name_that_is_used_as_a_variable_stays_undefined(run, code):
    assert (await run(code)).error.message.startswith("NameError")


async def test_random_with_no_import_comes_from_the_seed(run):
    values = [(await run("random.random()", seed=seed)).result for seed in (1, 2)]
    assert values[0] == (await run("import random\nrandom.random()", seed=1)).result != values[1]


async def test_an_error_keeps_its_line_after_a_name_with_no_import(run):
    result = await run("if math.pi:\n    x = shop.add(1, 2)\n    math.sqrt(-x)")
    assert (result.error.line, result.calls[0].line) == (3, 2)


async def test_the_policys_imports_bound_what_is_implied(make_cell, engine):
    cell = await make_cell(f'engine = "{engine}"\nimports = ["datetime"]')
    assert (await cell.execute("[timedelta(2).days, json_loads('1'), null]")).result == [2, 1, None]
    for code in ("math.pi", "Decimal(1)"):
        assert (await cell.execute(code)).error.message.startswith("NameError")


async def test_a_skill_wins_over_a_standard_name(make_cell, engine, tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/mean.py").write_text('def mean(n: int):\n    "Own."\n    return {"n": n}')
    cell = await make_cell(f'engine = "{engine}"\nskills = "skills"')
    assert (await cell.execute("mean(3).n")).result == 3


async def test_a_server_with_a_modules_name_is_told_apart_by_its_tools(make_cell, shop, engine):
    cell = await make_cell(
        f'engine = "{engine}"\n[servers.time]\nurl = "{shop.url}"\nread = ["add"]'
    )
    assert (await cell.execute("time.add(1, 2)")).result == 3
    assert (await cell.execute("time.time() > 0")).result is True
    assert (await cell.execute("time.add(1, time.time())")).error.message.startswith("NameError")


async def test_a_forgiven_script_gathers_pauses_and_resumes(make_cell, shop, engine):
    cell = await make_cell(f'engine = "{engine}"\n' + shop.toml())
    code = """order = shop.get_order('a')
await asyncio.gather(*[shop.refund(order.id, math.floor(n)) for n in (1.5, 2.5)])
order.status"""
    paused = await cell.execute(code)
    decisions = [Decision(call.call_id, approve=True) for call in paused.pending]
    assert len(decisions) == 2
    assert (await cell.resume(paused.id, decisions)).result == "open"
    assert sorted(write["arguments"]["amount"] for write in shop.writes()) == [1, 2]
