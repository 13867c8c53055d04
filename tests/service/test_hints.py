"""Hints that give the line to write."""

import pytest
from msgspec.structs import replace

from tests.servers.launch import free_port
from toolcell import Request
from toolcell.contract import OWNER


async def failure(cell, code, engine="wasm", **request):
    return (await cell.execute(Request(code=code, engine=engine, **request))).error


@pytest.mark.parametrize(
    "use",
    [
        "[row['id'] for row in rows]",
        "[row.get('id') for row in rows]",
        "max(rows, key=lambda row: row['id'])",
        "rows[0]",
        "rows[-1]",
        "rows[:3]",
        "rows.sort()",
    ],
)
async def test_a_page_used_as_a_list_gets_its_own_line_rewritten(cell, engine, use):
    error = await failure(cell, f"n = 25\nrows = mcp.shop.list_rows(n=n)\n{use}", engine)
    assert error.hint.splitlines()[0].endswith("write: rows = paginate(mcp.shop.list_rows, n=n)")


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("print(list_rows()[24]['id'])", "print(paginate(list_rows)[24]['id'])"),
        ("x = [r['id'] for r in list_rows(12)]", "x = [r['id'] for r in paginate(list_rows, 12)]"),
    ],
)
async def test_the_line_in_the_hint_runs(cell, engine, code, fix):
    assert (await failure(cell, code, engine)).hint.splitlines()[0].endswith(f"write: {fix}")
    assert await failure(cell, fix, engine) is None


async def test_a_call_over_several_lines_gets_the_general_form(cell):
    error = await failure(cell, "list_rows(\n    n=25,\n)[0]")
    assert "write: rows = paginate(mcp.shop.list_rows, ...)" in error.hint


async def test_a_list_inside_an_object_gets_its_key(cell, engine):
    code = """[row["id"] for row in text('{"cards": [{"id": 1}], "board": "b"}')]"""
    assert 'rows are in result["cards"]' in (await failure(cell, code, engine)).hint


async def test_another_mistake_with_a_page_gets_only_its_shape(cell, engine):
    assert "paginate" not in (await failure(cell, "list_rows()['nope']", engine)).hint


async def test_the_same_failing_script_is_told_so(cell, engine):
    async def is_told(code="get_order('A-1')['nope']", session="a", grant=OWNER, **request):
        request = Request(code=code, engine=engine, session=session, **request)
        return "already failed" in (await cell.execute(request, grant=grant)).error.hint

    assert not await is_told()
    assert not await is_told("get_order('A-2')['nope']")
    assert await is_told()
    assert not await is_told(session="b")
    assert not await is_told(inputs={"n": 1})
    assert not await is_told(grant=replace(OWNER, tenant="acme"))


@pytest.mark.parametrize("field", ["session", "subject", "tenant"])
async def test_a_lone_surrogate_in_a_callers_name_fails_no_run(cell, field):
    name = {field: "a\ud800"}
    request = Request(code="get_order('A-1')['nope']", session=name.pop("session", None))
    grant = replace(OWNER, **name)
    first, second = [(await cell.execute(request, grant=grant)).error for _ in range(2)]
    assert (first.kind, "already failed" in second.hint) == ("exception", True)
    assert (await cell.catalog(grant=grant)).tools


async def test_a_repeat_keeps_its_own_hint_first(cell):
    first, second = [await failure(cell, "list_rows()[7]") for _ in range(2)]
    assert second.hint.startswith(f"{first.hint}\nThis same script")


async def test_a_script_for_a_server_that_is_down_may_be_sent_again(make_cell):
    cell = await make_cell(f'[servers.s]\nurl = "http://127.0.0.1:{free_port()}/mcp"\nread = ["*"]')
    for _ in range(2):
        error = await failure(cell, "mcp.s.get()")
    assert "already failed" not in (error.hint or "")


async def test_a_script_that_waits_for_a_quota_may_be_sent_again(make_cell, shop_server):
    rule = '[servers.shop.tools.add]\nquota = "1/day"'
    cell = await make_cell(shop_server.toml(extra=rule))
    for _ in range(3):
        error = await failure(cell, "add(1, 2)")
    assert ("quota" in error.message, error.hint) == (True, None)
    for _ in range(2):
        error = await failure(cell, "mcp.other.add(1, 2)")
    assert "already failed" in error.hint


async def test_no_hint_asks_for_an_import_that_the_policy_forbids(make_cell):
    cell = await make_cell('imports = ["re"]')
    assert (await failure(cell, "math.pi")).hint.startswith("The policy does not allow math.")


@pytest.mark.parametrize("code", ["mcp.add(1, 2)", "from mcp import add\nadd(1, 2)"])
async def test_a_tool_with_no_server_after_mcp_gets_its_full_name(cell, engine, code):
    assert (await failure(cell, code, engine)).hint.startswith("Did you mean mcp.shop.add(")


@pytest.mark.parametrize(
    "code",
    [
        "rows = paginate(mcp.shop.list_rows, n=25, amount=3)\nlen(rows)",
        "rows = mcp.shop.list_rows(n=25, amount=3)\nlen(rows)",
    ],
)
async def test_a_key_passed_as_a_parameter_gets_a_filter_that_runs(cell, engine, code):
    advice, signature = (await failure(cell, code, engine)).hint.splitlines()
    fix = "rows = [row for row in paginate(mcp.shop.list_rows, n=25) if row['amount'] == 3]"
    assert advice == f"If amount is a key of its rows, then to filter by it, write: {fix}"
    assert signature.startswith("mcp.shop.list_rows(")
    result = await cell.execute(Request(code=f"{fix}\n[r['id'] for r in rows]", engine=engine))
    assert result.result == [3]


@pytest.mark.parametrize(
    "code",
    [
        "for r in list_rows(amount=3):\n    pass",
        "list_rows(**{'amount': 3})",
        "rows = list_rows(amount='>3')",
        "rows = list_rows(amount='3*')",
        "rows = list_rows(amount=[3, 4])",
        "row = {'amount': 3}\nrows = list_rows(amount=row['amount'])",
        "rows = list_rows(amount=3)['items']",
        "rows = await list_rows(amount=3)",
    ],
)
async def test_a_line_that_cannot_be_rewritten_gets_the_general_filter(cell, code):
    fix = "[row for row in paginate(mcp.shop.list_rows, ...) if row['amount'] == ...]"
    assert (await failure(cell, code)).hint.splitlines()[0].endswith(fix)


@pytest.mark.parametrize("code", ["list_rows(limt=3)", "get_order('A-1', colour='red')"])
async def test_a_misspelt_parameter_or_a_lookup_gets_no_filter(cell, code):
    assert "filter" not in (await failure(cell, code)).hint


async def test_a_known_shape_decides_whether_a_filter_is_offered(make_cell, shop_server):
    returns = '{ type = "array", items = { properties = { amount = { type = "integer" } } } }'
    rule = f"[servers.shop.tools.list_rows]\nreturns = {returns}"
    cell = await make_cell(shop_server.toml(extra=rule))
    assert (await failure(cell, "list_rows(amount=3)")).hint.startswith("amount is a key of")
    assert "filter" not in (await failure(cell, "list_rows(colour=3)")).hint


async def test_a_page_that_was_read_by_its_key_gets_no_line_to_write(cell):
    error = await failure(cell, "page = list_rows()\nstr(page['items'][0])['first']")
    assert error.hint.startswith("shop.list_rows returned {")


async def test_a_key_of_an_inner_object_gets_its_path(make_cell, shop_server):
    inner = '{ type = "object", properties = { city = { type = "string" } } }'
    returns = f'{{ type = "array", items = {{ properties = {{ address = {inner} }} }} }}'
    rule = f"[servers.shop.tools.list_rows]\nreturns = {returns}"
    cell = await make_cell(shop_server.toml(extra=rule))
    hint = (await failure(cell, "rows = list_rows(city='Oslo')")).hint
    assert hint.splitlines()[0].endswith("if row['address']['city'] == 'Oslo']")
