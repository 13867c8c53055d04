"""Runs rewritten scripts on the host's Python, with the simplest hooks that are correct."""

import ast
import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from toolcell.script import prepare

CORPUS = sorted((Path(__file__).parents[1] / "corpus").glob("*.py"))


async def run(text):
    """The script's variables, and the arguments of the calls that did not block."""
    deferred = []

    def tool(n):
        return {"k": n}

    async def finish(value):
        return await value if inspect.isawaitable(value) else value

    def start(n):
        deferred.append(n)
        future = asyncio.get_running_loop().create_future()
        future.set_result(tool(n))
        return future

    names = {
        "asyncio": asyncio,
        "tool": tool,
        "mcp": SimpleNamespace(shop=SimpleNamespace(get=tool)),
        "_tc_await": finish,
        "_tc_later": lambda function: start if function is tool else function,
    }
    code = compile(prepare(text).code, "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    await finish(eval(code, names))
    return names, deferred


@pytest.mark.parametrize(
    "text",
    [
        "r = [await tool(1), await(tool(2))]",
        "r = await asyncio.gather(tool(1), mcp.shop.get(2))",
        "shop = mcp.shop\nr = await asyncio.gather(shop.get(1), getattr(shop, 'get')(2))",
        "from asyncio import gather as g\nr = await g(*[tool(i) for i in (1, 2)])",
        "from asyncio import *\nr = await gather(*(tool(i) for i in (1, 2)))",
        "import asyncio as aio\nr = await aio.gather(*(tool(1),), *[tool(2) if 1 else tool(3)])",
        "a = tool(1)\nb = tool(2)\nr = [await a, await b]",
        "a, b = tool(1), tool(2)\nr = await asyncio.gather(a, b)",
        "t = []\nfor i in (1, 2):\n  t.append(tool(i))\nif t and len(t):\n"
        "  r = await asyncio.gather(*t)",
        "t: list = []\nt.extend(tool(i) for i in [1])\nt += [tool(2)]\n"
        "r = await asyncio.gather(*t)",
        "t = [tool(1)]\nt = t + [tool(2)]\nr = await asyncio.gather(*t[:2])",
        "t = [tool(1), tool(2)]\nr = [await one for one in t]",
        "t = {i: tool(i) for i in (1, 2)}\nr = await asyncio.gather(*t.values())\nzip(t, r)",
        "t = {}\nfor i in (1, 2):\n  t[i] = tool(i)\nr = [await v for k, v in t.items()]",
        "r = [await asyncio.wait_for(tool(1), 9), await asyncio.shield(arg=tool(2))]",
        "d, _ = await asyncio.wait({tool(1), tool(2)})\n"
        "r = sorted((x.result() for x in d), key=str)",
        "r = sorted([await x for x in asyncio.as_completed([tool(1), tool(2)])], key=str)",
        "async def f():\n  t = [tool(1), tool(2)]\n  return await asyncio.gather(*t)\n"
        "t = 1\nprint(t)\nr = await f()",
        "def do(i):\n  return tool(i)\nr = await asyncio.gather(*[do(i) for i in (1, 2)])",
        "def do(i):\n  return tool(i)\ndef both():\n  return [do(1), do(2)]\n"
        "t = both()\nr = await asyncio.gather(*t)",
        "async def f(n, c: int = 0):\n  return await c\n"
        "r = [await f(0, tool(1)), await f(c=tool(2), n=0)]",
        "async def f(t):\n  return await asyncio.gather(*t)\nr = await f(tool(i) for i in (1, 2))",
        "def f(*t):\n  return asyncio.gather(*t)\nr = await f(tool(1), *[tool(2)])",
    ],
)
async def test_calls_that_are_only_awaited_do_not_block(text):
    names, deferred = await run(text)
    assert names["r"] == [{"k": 1}, {"k": 2}]
    assert deferred == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "asyncio.create_task(tool(1))",
        "asyncio.ensure_future(tool(1))",
        "async with asyncio.TaskGroup() as tg:\n  tg.create_task(tool(1))",
        "from asyncio import TaskGroup\nasync with TaskGroup() as g:\n  g.create_task(tool(1))",
        "from mcp import shop as s\nawait s.get(1)",
    ],
)
def test_tasks_and_imported_servers_do_not_block(text):
    assert prepare(text).code.count("_tc_later(") == 1


@pytest.mark.parametrize(
    "text",
    [
        "r = await tool(1)['k']",
        "r = await tool(1).get('k')",
        "a = tool(1)\nr = a['k']\nawait a",
        "a = tool(1)\nr = 1 if a else await a",
        "a = tool(1)\nr = len(a)\nawait a",
        "a = tool(1)\na = 1\nr = await a",
        "a = b = tool(1)\nawait a\nr = b['k']",
        "a = tool(1)\nb = a\nawait a\nr = b['k']",
        "a = tool(1)\nawait a\ndef f():\n  return a['k']\nr = f()",
        "a = tool(1)\nawait a\nr = globals()['a']['k']",
        "a = tool(1)\nawait a\ng = globals\nr = g()['a']['k']",
        "a = tool(1)\nawait a\nr = vars()['a']['k']",
        "a = tool(1)\nawait a\nr = eval('a')['k']",
        "import builtins\na = tool(1)\nawait a\nr = builtins.eval('a')['k']",
        "import sys\na = tool(1)\nawait a\nr = sys._getframe().f_globals['a']['k']",
        "a = tool(1)\nawait a\nr = len(f'{a}') - 7",
        "async def f():\n  global a\n  a = tool(1)\n  await a\nawait f()\nr = a['k']",
        "async def f(t):\n  t.append(tool(1))\n  await t[0]\nu = []\nawait f(u)\nr = u[0]['k']",
        "u = []\nt = u\nt.append(tool(1))\nawait t[0]\nr = u[0]['k']",
        "u = t = []\nt += [tool(1)]\nawait t[0]\nr = u[0]['k']",
        "t = [0]\nt[0] = tool(1)\nawait t[0]\nr = [x['k'] for x in t][0]",
        "t = [tool(1)]\nr = len(t)",
        "t = [tool(1)]\nawait t[0]\nfor x in t:\n  r = x['k']",
        "r = (await [tool(1)])[0]['k']",
        "def gather(x):\n  return x['k']\nr = await gather(tool(1))",
        "class A:\n  def create_task(self, x):\n    return x['k']\n"
        "r = await A().create_task(tool(1))",
        "class A:\n  a = tool(1)\n  def f(self):\n    asyncio.gather(a)\nr = A.a['k']",
        "r = await (1 if tool(1) else 0)",
        "def do():\n  return tool(1)\nawait do()\nr = do()['k']",
        "def do():\n  return tool(1)\nawait do()\nf = do\nr = f()['k']",
        "def do():\n  return tool(1)\nawait do()\nr = globals()['do']()['k']",
        "async def do():\n  return tool(1)\nr = (await do())['k']",
        "def do():\n  try:\n    return tool(1)\n  except OSError:\n    pass\nr = (await do())['k']",
        "def do():\n  a = tool(1)\n  print('done')\n  return a\nr = (await do())['k']",
        "def d(f):\n  return lambda: f()['k']\n@d\ndef do():\n  return tool(1)\nr = await do()",
        "def do(n):\n  return do(0) if n else tool(1)\nr = (await do(1))['k']",
        "async def f(a, b):\n  await a\n  return b['k']\nr = await f(0, tool(1))",
        "async def f(a, b):\n  await a\n  return b['k']\nr = await f(*[0], tool(1))",
        "async def f(a, /, **k):\n  await a\n  return k['a']['k']\nr = await f(0, a=tool(1))",
        "async def f(a):\n  await a\nasync def f(a):\n  return a['k']\nr = await f(tool(1))",
        "async def f(a):\n  await a\n  return a\nr = (await f(tool(1)))['k']",
    ],
)
async def test_a_result_that_may_be_read_blocks(text):
    names, deferred = await run(text)
    assert (names["r"], deferred) == (1, [])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("async def f():\n  return 3\nr = await f() ** 2", 9),
        ("async def f():\n  return 3\nr = -await f() ** await f() + 1", -26),
        ("r = (await tool(1)).get('k')", 1),
        ("r = [await (1), await [2][\n0], -await 3]", [1, 2, -3]),
        ("r = await tool(tool(4)['k'])", {"k": 4}),
        ("r = await (0 if 0 else(tool)(1))", {"k": 1}),
        ("r = (await  # why\n  mcp.shop\n  .get(1))", {"k": 1}),
        (
            "x = 'a'\nr = f'{await x=} { await x = :>3} {await x=!s}'",
            "await x='a'  await x =   a await x=a",
        ),
        ("r = f'{await tool(1)=}'", "await tool(1)={'k': 1}"),
        ("async def f(a):\n  return await locals()\nr = await f(1)", {"a": 1}),
        (
            "class A:\n  async def f(self):\n    return 1\n"
            "class B(A):\n  async def f(self):\n    return await super().f() + 1\n"
            "r = await B().f()",
            2,
        ),
    ],
)
async def test_meaning_is_kept(text, value):
    names, _ = await run(text)
    assert names["r"] == value


@pytest.mark.parametrize(
    "text", ["await -x", "await await x", "await *a.b", "await x.\ny()", "await\nx", "await f(1"]
)
def test_invalid_scripts_stay_invalid(text):
    with pytest.raises(SyntaxError):
        ast.parse(prepare(text).code)


def test_await_works_in_syntax_newer_than_the_grammar():
    text = "def f[T = int](x: T): pass\nr = await tool(1)\nr"
    script = prepare(text)
    assert script.code == text.replace("tool(1)", "_tc_await(tool(1))")
    assert script.code[slice(*script.last_expression)] == "r"


def test_await_in_a_string_or_comment_is_text():
    text = "'await f()'  # await g()"
    assert prepare(text).code == text


@pytest.mark.parametrize("file", CORPUS, ids=lambda file: file.stem)
def test_corpus_prints_the_same_when_fenced_and_rewritten(file, capsys):
    async def finish(value):
        return await value if inspect.isawaitable(value) else value

    def printed(source):
        names = {"__name__": "__main__", "_tc_await": finish, "_tc_later": lambda f: f}
        exec(compile(source, file.name, "exec"), names)
        return capsys.readouterr().out

    text = file.read_text(encoding="utf-8")
    code = prepare(f"```python\n{text}\n```").code
    if "await " not in text:
        assert code == f"\n{text}\n"
        return
    # Off this thread, where `asyncio.run` would unset the suite's event loop.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(printed, code).result() == file.with_suffix(".out").read_text("utf-8")
