"""Every way that a model might call a tool, on both engines."""

import pytest

from tests.waiting import shop_stats
from toolcell import Decision
from toolcell.broker import RunHost

STYLES = {
    "server": "mcp.shop.add(a=1, b=2)",
    "flat": "actions.add(1, 2)",
    "bare": "add(1, b=2)",
    "exact": 'call_tool("shop.add", {"a": 1, "b": 2})',
    "module": 'toolcell.call_tool("shop.add", {"a": 1, "b": 2})',
    "awaited": "await mcp.shop.add(1, 2)",
    "awaited later": "x = add(1, 2)\nawait x",
    "awaited exact": 'await call_tool("shop.add", {"a": 1, "b": 2})',
    "awaited twice": "x = await add(1, 2)\nawait x",
    "both": "add(1, 0) + await add(1, 1)",
    "import": "import mcp\nmcp.shop.add(1, 2)",
    "from import": "from mcp import shop\nshop.add(1, 2)",
    "from server": "from mcp.shop import add as plus\nplus(1, 2)",
    "alias": "f = mcp.shop.add\nf(1, 2)",
    "computed": 'getattr(mcp.shop, "a" + "dd")(1, 2)',
    "return": "if add(1, 1):\n    return add(1, 2)\nprint('not reached')",
    "return in try": "try:\n    return add(1, 2)\nexcept:\n    print('caught')",
    "main": "import asyncio\nasync def main():\n    return await add(1, 2)\nasyncio.run(main())",
    "plain in async": "async def main():\n    return add(1, 2)\nawait main()",
    "forgotten await": "async def main():\n    return await add(1, 2)\nmain()",
    "gather": "import asyncio\nsum(await asyncio.gather(add(1, 0), add(1, 1)))",
    "gather later": "t = [add(i, 0) for i in (1, 2)]\nsum(await asyncio.gather(*t))",
    "gather values": "a = add(1, 0)\nb = a + 1\nsum(await asyncio.gather(a, b))",
    "gather generator": "sum(await asyncio.gather(*(add(i, 0) for i in (1, 2))))",
    "needless loads": "import json\njson.loads(echo(3))['value']",
    "needed loads": "import json\njson.loads(text('3'))",
    "fenced": "```python\nadd(1, 2)\n```",
    "indented": "    x = add(1, 2)\n    x\n",
    "new syntax": 'd = {"k": add(1, 2)}\nint(f"{d["k"]}")',
    "windows": "\ufeffx = add(1, 2)\r\nx\r\n",
}


@pytest.mark.parametrize("code", STYLES.values(), ids=STYLES)
async def test_style(run, code):
    result = await run(code)
    assert (result.error, result.result, result.stdout, result.warnings) == (None, 3, "", [])
    assert {call.status for call in result.calls} == {"ok"}


@pytest.mark.parametrize(
    "gathering",
    [
        "await asyncio.gather(*[slow(20, i, 8) for i in range(8)])",
        "calls = []\nfor i in range(8):\n    calls.append(slow(20, i, 8))\n"
        "await asyncio.gather(*calls)",
        "async def one(i):\n    return await slow(20, i, 8)\n"
        "await asyncio.gather(*[one(i) for i in range(8)])",
    ],
)
async def test_eight_gathered_calls_overlap(run, cell, gathering):
    await shop_stats(cell, reset=True)
    result = await run(gathering)
    assert result.result == [{"value": i, "peak": 8} for i in range(8)]


async def test_no_more_than_the_bound_overlap(run, cell):
    await shop_stats(cell, reset=True)
    result = await run("len(await asyncio.gather(*[slow(20, i, 16) for i in range(40)]))")
    assert result.result == 40
    assert (await shop_stats(cell))["peak"] == 16


async def test_odd_names_reach_their_own_tools(run):
    code = """[call_tool("shop.a-b"), call_tool("shop.a_b"), mcp.shop.docs_create(),
    mcp.shop.import_(), call_tool("shop.2fa")]"""
    assert (await run(code)).result == ["a-b", "a_b", "docs.create", "import", "2fa"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("""text('{"a": 1}')["a"]""", 1),
        ("text('00123')", "00123"),
        ("echo(1234567890123456789)['value']", 1234567890123456789),
        ("echo(-(10**30) - 1)['value']", -(10**30) - 1),
        ("echo('é\\u2028😀\\x00')['value']", "é\u2028😀\x00"),
        ("from decimal import Decimal\necho(Decimal('1.10'))['value']", "1.10"),
        ("texts(['a', 'b'])", ["a", "b"]),
    ],
)
async def test_values_cross_unchanged(run, code, expected):
    assert (await run(code)).result == expected


async def test_a_failed_call_can_be_caught(run):
    result = await run("try:\n    fail('no stock')\nexcept ToolError as e:\n    print(e)")
    assert result.status == "ok"
    assert "no stock" in result.stdout
    assert [call.status for call in result.calls] == ["error"]


async def test_a_failed_call_ends_the_run_with_its_line(run):
    error = (await run("x = 1\nfail('no stock')")).error
    assert (error.kind, error.line) == ("tool", 2)
    assert "no stock" in error.message


async def test_gather_can_return_a_tool_error(run):
    code = "r = await asyncio.gather(add(1, 2), fail(), return_exceptions=True)\n"
    assert (await run(code + "[r[0], isinstance(r[1], ToolError)]")).result == [3, True]


async def test_writes_before_an_exception_are_listed(run, shop):
    result = await run("refund('a', 1)\nrefund('b', 2)\n1 / 0")
    assert result.error.kind == "exception"
    assert [(call.access, call.status) for call in result.calls] == [("write", "ok")] * 2
    assert [warning.kind for warning in result.warnings] == ["writes_made"]
    assert len(shop.writes()) == 2


async def test_a_call_that_is_never_awaited_is_still_made(run, shop):
    result = await run("t = [refund('a', 1)]\nif len(t) > 1:\n    await asyncio.gather(*t)")
    assert [call.status for call in result.calls] == ["ok"]
    assert len(shop.writes()) == 1


async def test_paginate_reads_every_page(run):
    result = await run("[row['id'] for row in paginate(mcp.shop.list_rows, n=25)]")
    assert result.result == list(range(25))
    assert (result.usage.pages_read, result.usage.rows_read, result.warnings) == (3, 25, [])


async def test_paging_by_hand_leaves_no_warning(run):
    code = "p = list_rows()\nwhile p['next_cursor']:\n    p = list_rows(cursor=p['next_cursor'])\n1"
    result = await run(code)
    assert (result.usage.pages_read, result.warnings) == (3, [])


@pytest.mark.parametrize(
    "code", ["len(list_rows()['items'])", "len(list(paginate(list_rows, max_pages=1)))"]
)
async def test_an_unread_cursor_warns(run, code):
    result = await run(code)
    assert (result.result, [w.kind for w in result.warnings]) == (10, ["unread_pages"])


async def test_a_script_can_look_tools_up(run):
    result = await run("print(search_tools('two integers'))\nprint(describe_tool('shop.refund'))")
    assert "add(" in result.stdout
    assert "order_id" in result.stdout
    assert result.calls == []


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("[sum(1 for _ in p), len([r for r in p]), len(list(p))]", [25, 25, 25]),
        ("[bool(p), len(p), p[0]['id'], p[-1]['id'], p[12]['id']]", [True, 25, 0, 24, 12]),
        (
            "[[r['id'] for r in s] for s in (p[:0], p[9:11], p[-1:], p[1::-1])]",
            [[], [9, 10], [24], [1, 0]],
        ),
        (
            "[p[24] in p, 5 in p, p == list(p), len(p + p), len([1] + p)]",
            [True, False, True, 50, 26],
        ),
        ("a = b = []\na += p\nlen(b)", 25),
        ("[next(p)['id'], next(p)['id'], len(list(p)), len(p)]", [0, 1, 23, 23]),
        ("n = 0\nwhile next(p, None):\n    n += 1\nn", 25),
        ("p.sort(key=lambda r: -r['id'])\n[p[0]['id'], next(reversed(p))['id']]", [24, 0]),
        (
            "[json.dumps(p, default=str) == json.dumps(list(p)), str(p) == str(list(p))]",
            [True, True],
        ),
        (
            "from itertools import islice\nsizes = []\n"
            "while batch := list(islice(p, 12)):\n    sizes.append(len(batch))\nsizes",
            [12, 12, 1],
        ),
        (
            "from itertools import islice\nsizes = [len(p), p[0]['id'], sum(1 for _ in p)]\n"
            "while batch := list(islice(p, 12)):\n    sizes.append(len(batch))\nsizes",
            [25, 0, 25, 12, 12, 1],
        ),
        (
            "import itertools\nids = []\nbatch = [*itertools.islice(p, 12)]\nwhile batch:\n"
            "    ids.append(batch[0]['id'])\n    batch = [*itertools.islice(p, 12)]\nids",
            [0, 12, 24],
        ),
        (
            "from itertools import islice\ndone = 0\n"
            "while done < len(p):\n    done += len(list(islice(p, 5)))\ndone",
            25,
        ),
        (
            "from itertools import islice\nsizes = [len(p), len(list(islice(p, 3))), len(p)]\n"
            "while batch := list(islice(p, 12)):\n    sizes.append(len(batch))\n[*sizes, len(p)]",
            [25, 3, 25, 12, 12, 1, 25],
        ),
        ("len([1 for a in p for b in p])", 625),
        ("[len(await p), len([r async for r in p])]", [25, 25]),
    ],
)
async def test_a_stored_paginate_is_a_list(run, use, expected):
    result = await run(f"p = paginate(list_rows, n=25)\n{use}")
    assert (result.error, result.result, len(result.calls)) == (None, expected, 3)


@pytest.mark.parametrize(
    "code",
    [
        "try:\n    rows = paginate(fail)\nexcept ToolError:\n    print('caught')",
        "def rows():\n    return paginate(fail)\n"
        "try:\n    rows()\nexcept Exception:\n    print('caught')",
        "import contextlib\nwith contextlib.suppress(ToolError):\n"
        "    rows = paginate(fail)\n    print('not ')\nprint('caught')",
    ],
)
async def test_a_failing_paginate_is_caught_where_it_is_called(run, code):
    result = await run(code)
    assert (result.stdout, result.error) == ("caught\n", None)


@pytest.mark.parametrize(
    "beside",
    [
        'if __name__ == "__main__":\n    pass',
        "# exec, eval, globals and locals",
        'options = {"vars": 1}',
        "vars = {}\nprint(vars, dict(eval=1), end='')",
        "def exec(locals):\n    return locals\nexec(1)",
    ],
)
async def test_stored_calls_are_gathered_whatever_words_stand_beside(
    make_cell, shop, engine, beside
):
    cell = await make_cell(f'engine = "{engine}"\n' + shop.toml())
    calls = "calls = [refund(o, 1) for o in ('o1', 'o2', 'o3')]\nawait asyncio.gather(*calls)"
    assert len((await cell.execute(f"{beside}\n{calls}")).pending) == 3
    calls = "calls = [fail(), add(1, 2)]\n(await asyncio.gather(*calls, return_exceptions=True))[1]"
    assert (await cell.execute(f"{beside}\n{calls}")).result == 3


@pytest.mark.parametrize("kind", ["RuntimeError", "TypeError", "NotImplementedError"])
@pytest.mark.parametrize("text", ["Monty", "not yet supported", "Monty does not support this"])
async def test_a_computed_error_message_is_never_taken_for_a_gap(run, kind, text):
    for error in (f"{kind}(f'{{inputs[\"text\"]}}!')", f"{kind}(inputs['text'] + '!')"):
        code = f"try:\n    raise {error}\nexcept {kind} as error:\n    print(error)\nraise {error}"
        result = await run(code, inputs={"text": text})
        assert (result.stdout, result.error.kind) == (f"{text}!\n", "exception")
        assert result.error.message == f"{kind}: {text}!"


async def test_an_empty_paginate_is_false(run):
    assert (await run("bool(paginate(list_rows, n=0))")).result is False


@pytest.mark.parametrize(
    ("use", "pages"), [("bool(p)", 1), ("p[9]", 1), ("p[:11]", 2), ("p[:0]", 0)]
)
async def test_paginate_reads_no_further_than_it_must(wasm, use, pages):
    result = await wasm(f"p = paginate(list_rows)\n{use}")
    assert (result.error, len(result.calls)) == (None, pages)


UNPARSABLE_PAGE = """
def page(item, following):
    return f'{{"items": [{item}], "next_cursor": {json.dumps(following)}}}'
first = page(1, page("9" * 5000, page(3, None)))
p = paginate(mcp.shop.text, text=first, cursor_param="text")
try:
    USE
except ValueError:
    print("too many digits")
"""


@pytest.mark.parametrize(("use", "calls"), [("list(p)", 3), ("[*iter(p)]", 2), ("p[:9]", 2)])
async def test_a_page_is_asked_for_ahead_only_when_all_are_wanted(wasm, use, calls):
    result = await wasm(UNPARSABLE_PAGE.replace("USE", use))
    assert (result.stdout, result.error, len(result.calls)) == ("too many digits\n", None, calls)
    assert "never_awaited" not in [warning.kind for warning in result.warnings]


async def test_a_paged_write_is_never_sent_ahead(make_cell, shop):
    rules = 'read = ["add"]\nwrite = ["text"]\ntools.text.approval = false'
    cell = await make_cell(f'[servers.shop]\nurl = "{shop.url}"\n{rules}')
    result = await cell.execute(UNPARSABLE_PAGE.replace("USE", "list(p)"))
    assert (result.stdout, result.usage.writes, len(result.calls)) == ("too many digits\n", 2, 2)


@pytest.mark.parametrize("calls", [3, 2], ids=["read ahead", "stored with no such mark"])
async def test_a_replay_reads_ahead_only_where_the_run_did(make_cell, shop, monkeypatch, calls):
    cell = await make_cell('record = "full"\n' + shop.toml())
    deliver = RunHost._deliver

    def unmarked(host, id, entry):
        entry.read_ahead = False
        return deliver(host, id, entry)

    with monkeypatch.context() as patch:
        patch.setattr(RunHost, "_deliver", unmarked if calls == 2 else deliver)
        result = await cell.execute(UNPARSABLE_PAGE.replace("USE", "list(p)"))
    again = await cell.replay(result.id)
    assert (again.error, again.stdout, len(again.calls)) == (None, "too many digits\n", calls)
    assert again.usage.fuel == result.usage.fuel


async def test_a_page_that_was_given_up_is_not_the_answer_to_the_next_call(wasm):
    code = """
json.dumps = lambda value: str(value)
try:
    list(paginate(list_rows))
except TypeError:
    print("given up")
add(1, 2)
"""
    result = await wasm(code)
    assert (result.stdout, result.result) == ("given up\n", 3)


async def test_pages_read_ahead_wait_for_their_approvals_and_replay(make_cell, shop):
    rule = "[servers.shop.tools.list_rows]\napproval = true"
    cell = await make_cell('record = "full"\n' + shop.toml(extra=rule))
    result = await cell.execute("[row['id'] for row in list(paginate(list_rows))]")
    for page in range(3):
        (waiting,) = result.pending
        assert (waiting.call_id, result.usage.pages_read) == (f"c{page + 1}", page)
        result = await cell.resume(result.id, [Decision(waiting.call_id, approve=True)])
    assert (result.result, result.warnings) == (list(range(25)), [])
    assert (await cell.replay(result.id)).result == result.result


async def test_a_loop_over_paginate_does_not_keep_the_rows(wasm):
    code = """import sys
for row in paginate(list_rows, n=300, limit=100):
    first = row if row["id"] == 0 else first
    if row["id"] == 299:
        print(sys.getrefcount(first) == sys.getrefcount(alone := {}))
"""
    assert (await wasm(code)).stdout == "True\n"


async def test_a_failed_paginate_never_passes_for_a_short_list(wasm):
    code = "p = paginate(list_rows, n='x')\ntry:\n    list(p)\nexcept ToolError:\n    pass\nlen(p)"
    error = (await wasm(code)).error
    assert error.kind == "tool"


async def test_a_decimal_is_sent_as_the_number_that_a_tool_wants(run, shop):
    code = "from decimal import Decimal as D\nrefund('a', D('10.50'))\nadd(D('1'), D('2.00'))"
    result = await run(code)
    assert (result.result, [call.status for call in result.calls]) == (3, ["ok", "ok"])
    assert "10.5" in repr(shop.writes())
    assert "10.50" not in repr(shop.writes())


@pytest.mark.parametrize(
    "code",
    [
        "def do(f):\n    return f()\n"
        "r = await asyncio.gather(*[do(f) for f in (tick, fail, tick)], return_exceptions=True)",
        "async def safe(c):\n    try:\n        return await c\n"
        "    except ToolError as e:\n        return e\n"
        "r = await asyncio.gather(safe(tick()), safe(fail()), safe(tick()))",
        "async def run_all(calls):\n"
        "    return await asyncio.gather(*calls, return_exceptions=True)\n"
        "r = await run_all([f() for f in (tick, fail, tick)])",
    ],
)
async def test_a_call_through_a_helper_fails_where_it_is_awaited(run, code):
    result = await run(code + "\n[isinstance(x, ToolError) for x in r]")
    assert (result.error, result.result, result.warnings) == (None, [False, True, False], [])


@pytest.mark.parametrize(
    "code",
    [
        "def main():\n    return add(1, 2)\nif __name__ == '__main__':\n  x = 1\n  main()  # go",
        'async def main():\n    return add(1, 2)\nif __name__=="__main__": asyncio.run(main())',
        "async def main():\n    return add(1, 2)\nif __name__ == '__main__':\n    main()\n",
        "if not add(1, 1):\n    return 0\nif __name__ == '__main__':\n    add(1, 2)",
    ],
)
async def test_a_main_guard_gives_the_result(run, code):
    result = await run(code)
    assert (result.error, result.result, result.warnings) == (None, 3, [])


@pytest.mark.parametrize(
    ("code", "expected", "calls"),
    [
        ("dict(zip('ab', map(add, [1, 2, 3], [1, 1, 1])))", {"a": 2, "b": 3}, 2),
        ("any(map(add, [0, 1, 2], [0, 0, 0]))", True, 2),
        ("all(map(add, [1, 0, 2], [0, 0, 0]))", False, 2),
        ("next(zip('ab', map(add, [1, 2], [1, 1])))", ["a", 2], 1),
        ("next(enumerate(map(add, [1, 2], [1, 1])))", [0, 2], 1),
        ("[r['id'] for _, r in zip(range(2), paginate(list_rows))]", [0, 1], 1),
        ("next(paginate(list_rows))['id']", 0, 1),
    ],
)
async def test_a_builtin_makes_only_the_calls_that_it_reads(run, code, expected, calls):
    result = await run(code)
    assert (result.error, result.result, len(result.calls)) == (None, expected, calls)


async def test_a_tool_error_is_also_under_mcp_and_has_a_message(run):
    code = "try:\n    fail('no stock')\nexcept mcp.ToolError as e:\n    print(e.message)"
    assert "no stock" in (await run(code)).stdout


@pytest.mark.parametrize("subject", ["refund", "mcp.shop.refund", "actions.refund", "'refund'"])
async def test_help_describes_a_tool(run, subject):
    result = await run(f"help({subject})\ndescribe_tool('shop.refund')")
    assert (result.stdout, result.calls) == (result.result + "\n", [])


async def test_help_on_a_server_gives_the_reference(run):
    assert "mcp.shop.add(" in (await run("help(mcp.shop)")).stdout


async def test_deleting_gathered_calls_does_not_make_them_block(make_cell, shop):
    code = "calls = [refund(o, 1) for o in 'abc']\nawait asyncio.gather(*calls)\ndel calls"
    assert len((await (await make_cell(shop.toml())).execute(code)).pending) == 3
