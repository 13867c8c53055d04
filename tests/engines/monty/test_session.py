"""What the host is asked, and in what order."""

import pytest

from tests.engines.monty.driving import TableHost


async def test_each_way_to_name_a_tool_reaches_the_host_with_its_line(monty):
    ran = await monty(
        "from mcp.shop import (find,\n    other)\n"
        "find(1)\n"
        "shop = mcp.shop; shop.get(2)\n"
        "getattr(getattr(mcp, 'sh' + 'op'), 'a' + 'b')(3)\n"
        "mcp.shop.docs.create(4)\n"
        "toolcell.call_tool('shop.x', {'a': 5}, b=6)\n"
        "[*actions.echo([7])]\n"
        "search_tools('é')"
    )
    assert ran.value == "é"
    assert [(call.via, call.name, call.arguments, call.line) for call in ran.host.calls] == [
        ("mcp", "shop.find", "[[1],{}]", 3),
        ("mcp", "shop.get", "[[2],{}]", 4),
        ("mcp", "shop.ab", "[[3],{}]", 5),
        ("mcp", "shop.docs.create", "[[4],{}]", 6),
        ("exact", "shop.x", '[[],{"a":5,"b":6}]', 7),
        ("actions", "echo", "[[[7]],{}]", 8),
        ("helper", "search_tools", '[["é"],{}]', 9),
    ]


async def test_a_semaphore_bounds_the_overlap(monty):
    ran = await monty(
        "room = asyncio.Semaphore(3)\n"
        "async def one(n):\n    async with room:\n        return await echo(n)\n"
        "await asyncio.gather(*[one(n) for n in range(8)])"
    )
    assert (ran.value, ran.host.most_in_flight) == (list(range(8)), 3)


async def test_wait_for_cancels_the_call_that_it_gives_up_on(monty):
    ran = await monty(
        "try: await asyncio.wait_for(hang(), 1)\nexcept TimeoutError: print('late')\nawait echo(1)"
    )
    assert (ran.value, ran.host.stdout, ran.host.cancelled) == (1, "late\n", [ran.host.calls[0].id])


async def test_a_gathered_refusal_keeps_its_class_and_the_line_of_its_call(monty):
    ran = await monty("await asyncio.gather(\n    echo(1),\n    deny())")
    failure = ran.failure
    assert (failure.exception, failure.message) == ("ToolDenied", "ToolDenied: not today")
    assert failure.line == 3
    assert "deny())" in failure.traceback
    assert "_tc_" not in failure.traceback


@pytest.mark.parametrize(
    ("code", "pages"),
    [
        ("for row in paginate(pages): break", 1),
        ("async for row in paginate(pages): break", 1),
        ("for n, row in enumerate(paginate(pages)): break", 1),
        ("any(row == 2 for row in paginate(pages))", 2),
        ("from itertools import islice\nlist(islice(paginate(pages), 3))", 2),
        ("assert list(paginate(pages)) == list(range(6))", 3),
    ],
)
async def test_paginate_reads_only_the_pages_that_are_needed(monty, code, pages):
    ran = await monty(code)
    assert (ran.failure, ran.warned, len(ran.host.calls)) == (None, [], pages)


async def test_paginate_stops_on_keywords_that_repeat(monty):
    ran = await monty("list(paginate(circle))")
    assert (ran.failure.exception, len(ran.host.calls)) == ("ToolError", 2)


@pytest.mark.parametrize(
    "code",
    [
        "def g(): f()\ng()",
        "asyncio.create_task(f())\npass",
        "asyncio.create_task(f())\nawait asyncio.sleep(1)",
        "both = asyncio.gather(f(), f())",
    ],
)
async def test_work_that_nothing_awaits_gives_a_warning(monty, code):
    ran = await monty(f"async def f(): 1 / 0\n{code}")
    assert (ran.failure, ran.warned) == (None, ["never_awaited"])


async def test_the_seed_and_the_order_of_deliveries_decide_the_run(monty):
    code = (
        "import os, random, time, uuid\nlog = []\n"
        "async def one(n):\n"
        "    log.append([await echo(n), random.random()])\n    await asyncio.sleep(n)\n"
        "await asyncio.gather(one(1), one(2), one(3))\nrandom.seed()\n"
        "log, time.time(), uuid.uuid4(), random.random(), list(set('abcdef')), hash('a'), id(log)"
    )
    first = (await monty(code)).value
    assert first[1] == 1_800_000_003
    assert (await monty(code)).value == first
    assert (await monty(code, seed=2)).value[2:4] != first[2:4]
    reversed_log = (await monty(code, TableHost(newest_first=True))).value[0]
    assert [n for n, _ in reversed_log] == [3, 2, 1]


async def test_a_task_that_spins_starves_no_call(monty):
    code = (
        "t = asyncio.create_task(echo(1))\nwhile not t.done(): await asyncio.sleep(0)\nt.result()"
    )
    assert (await monty(code)).value == 1


async def test_a_wait_that_nothing_can_end_fails_at_once(monty):
    assert (
        "nothing will ever finish" in (await monty("await asyncio.Event().wait()")).failure.message
    )


async def test_there_are_no_files_and_no_environment(monty, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "secret")
    (file := tmp_path / "note.txt").write_text("secret")
    assert (await monty(f"open({str(file)!r}).read()")).failure.exception == "FileNotFoundError"
    ran = await monty(
        f"import os\nos.getenv('SHOP_TOKEN'), dict(os.environ), os.path.exists({str(file)!r})"
    )
    assert ran.value == [None, {}, False]


@pytest.mark.parametrize(
    "request_", ["", "'call', 'sideways', 'echo', '[]', 1, False", "'call', 'bare', 1", "'open', 9"]
)
async def test_a_malformed_request_ends_the_run_and_starts_nothing(monty, request_):
    ran = await monty(f"_tc_ask({request_})")
    assert (ran.failure.kind, ran.host.calls) == ("exception", [])


async def test_a_forged_result_that_the_host_cannot_spell_is_the_scripts_failure(monty):
    ran = await monty("import json\n_tc_finish = lambda value: value\nreturn [10**5000]")
    assert (ran.failure.kind, ran.failure.message) == ("contract", "The result is not JSON.")


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("1 + 1", "2"),
        ("1 > 2", "false"),
        ("'é' * 2  # two", '"éé"'),
        ("10**30", str(10**30)),
        ("{2, 1}, None", "[[1,2],null]"),
        ("print(1)", None),
        ("x = 1", None),
    ],
)
async def test_a_script_that_needs_no_rewriting_gives_the_same_result(monty, code, result):
    for text in (code, f"import math\n{code}"):
        ran = await monty(text)
        assert (ran.failure, ran.outcome.result) == (None, result)


@pytest.mark.parametrize("code", ["'x' * 101", "'é' * 60", "['x' * 101]", "'\\n' * 60"])
async def test_a_result_is_measured_as_json_bytes(monty, code):
    assert (await monty(code, output=100)).failure.limit == "output"
