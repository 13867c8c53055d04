"""What is learned from real replies, who sees it, and what happens when the store is down."""

import json

import pytest
from msgspec.structs import replace

from tests.databases import outage, sql
from tests.waiting import until
from toolcell import Request
from toolcell.contract import OWNER, ToolSpec
from toolcell.runs import learned_shapes
from toolcell.store import connections

ROW = "{id: int, name: str, amount: int}"
ROWS = "mcp.shop.rows(3)"
ACME, OTHER = replace(OWNER, tenant="acme"), replace(OWNER, tenant="other")


async def returns(cell, tool, grant=OWNER, client_tools=()):
    catalog = await cell.catalog(grant=grant, client_tools=client_tools)
    return catalog.resolve("exact", tool).signature.partition(" -> ")[2]


def answer(value):
    return f"mcp.shop.text({json.dumps(value)!r})"


@pytest.fixture
async def cell(make_cell, shop):
    return await make_cell('record = "full"\n' + shop.toml())


@pytest.mark.parametrize(
    ("code", "tool", "expected"),
    [
        (ROWS, "rows", f"list[{ROW}]"),
        ("mcp.shop.rows(50_000); 1 / 0", "rows", f"list[{ROW}]"),
        ("mcp.shop.structured_rows(2)", "structured_rows", f"list[{ROW}]"),
        ("""mcp.shop.wrapped('{"total": "1.50"}')""", "wrapped", "{total: str(decimal)}"),
        ("call_raw('shop.rows', {'n': 1})", "rows", f"list[{ROW}]"),
        (
            "list(paginate(mcp.shop.list_rows, n=55))",
            "list_rows",
            f"{{items: list[{ROW}], next_cursor: str|None}}",
        ),
        ("mcp.shop.fail()", "fail", ""),
        (answer({"error": "no such order"}), "text", ""),
    ],
)
async def test_the_next_listing_shows_what_a_plain_call_gets(cell, code, tool, expected):
    await cell.execute(code)
    assert await returns(cell, tool) == expected


@pytest.mark.parametrize(("results", "expected"), [("list", "list[{id: int}]"), ("text", "str")])
async def test_the_policys_results_setting_is_part_of_the_shape(make_cell, shop, results, expected):
    cell = await make_cell(shop.toml(extra=f'results = "{results}"'))
    await cell.execute(answer({"id": 1}))
    assert await returns(cell, "text") == expected


async def test_a_write_teaches_only_once_it_is_sent(cell):
    plan = await cell.execute(Request(code="mcp.shop.refund('a', 1.5)", mode="dry_run"))
    assert await returns(cell, "refund") == ""
    await cell.apply(plan.id)
    assert await returns(cell, "refund") == "{refund_id: str, order_id: str, amount: float}"


async def test_learning_can_be_turned_off(make_cell, shop, store_url):
    off = await make_cell("learn_shapes = false\n" + shop.toml(), store=store_url)
    await off.execute("mcp.shop.text('a')")
    await off.close()
    assert sql(store_url, "SELECT value FROM toolcell_notes") == []
    on = await make_cell(shop.toml(), store=store_url)
    await on.execute(ROWS)
    assert await returns(on, "rows")
    off = await make_cell("learn_shapes = false\n" + shop.toml(), store=store_url)
    assert await returns(off, "rows") == ""


async def test_each_tenant_has_its_own(cell):
    await cell.execute(answer({"acme_id": 1}), grant=ACME)
    assert (await returns(cell, "text", OTHER), await returns(cell, "text")) == ("", "")
    await cell.execute(answer([1]), grant=OTHER)
    assert await returns(cell, "text", ACME) == "{acme_id: int}"
    assert await returns(cell, "text", OTHER) == "list[int]"
    look = "describe_tool('shop.text') + search_tools('exactly this text')"
    assert (await cell.execute(look, grant=ACME)).result.count("acme_id") == 2
    assert "acme_id" not in (await cell.execute(look, grant=OTHER)).result


@pytest.mark.parametrize("passed", ["inputs['password']", "echo({'token': 'open-sesame'})"])
async def test_a_secret_that_comes_back_as_a_key_is_not_learned(cell, passed):
    inputs = {"password": "open-sesame"} if "inputs" in passed else {}
    code = f"{passed}\n{answer({'id': 'a', 'open-sesame': 1})}"
    await cell.execute(Request(code=code, inputs=inputs))
    assert await returns(cell, "text") == ""
    await cell.execute(Request(code=f"{passed}\n{answer({'id': 'open-sesame'})}", inputs=inputs))
    assert await returns(cell, "text") == "{id: str}"


async def test_a_replay_neither_learns_nor_sees_what_was_learned_since(cell):
    digest = (await cell.catalog()).digest
    first = await cell.execute(f"print(describe_tool('shop.rows')); {ROWS}")
    assert await returns(cell, "rows")
    stored = sql(cell.settings.store, "SELECT value FROM toolcell_notes")
    again = await cell.replay(first.id)
    assert (again.stdout, again.warnings) == (first.stdout, [])
    assert (await cell.catalog()).digest == digest
    assert sql(cell.settings.store, "SELECT value FROM toolcell_notes") == stored


async def test_replicas_complete_one_shape_and_settle_on_it(
    make_cell, shop, store_url, monkeypatch
):
    monkeypatch.setattr(learned_shapes, "REFRESH", 0)
    cells = [await make_cell(shop.toml(), store=store_url) for _ in range(2)]
    for number, key in enumerate(["name", "name", "code", "name", "name", "total", "price"]):
        await cells[number % 2].execute(answer({"id": 1, key: 1}))
        await cells[number % 2].catalog()
    expected = "{id: int, name?: int, code?: int}"
    assert [await returns(cell, "text") for cell in cells] == [expected] * 2


async def test_a_short_command_leaves_its_shapes_for_the_next(make_cell, shop, store_url):
    first = await make_cell(shop.toml(), store=store_url)
    await first.execute(ROWS)
    await first.close()
    assert await returns(await make_cell(shop.toml(), store=store_url), "rows") == f"list[{ROW}]"


async def test_a_changed_tool_is_learned_again(cell):
    async def define(description, remove):
        await cell.execute(f"mcp.shop.swap_tools(['fresh'], {remove}, description={description!r})")

        async def is_listed():
            return any(tool.description == description for tool in (await cell.catalog()).tools)

        await until(is_listed)

    try:
        for description, remove in (("Old.", []), ("New.", ["fresh"])):
            await define(description, remove)
            assert await returns(cell, "fresh") == ""
            await cell.execute("mcp.shop.fresh()")
            assert await returns(cell, "fresh") == "str"
    finally:
        await cell.execute("mcp.shop.swap_tools(remove=['fresh'])")
    assert len(sql(cell.settings.store, "SELECT 1 FROM toolcell_notes")) == 2  # and swap_tools


async def test_a_callers_own_tool_is_learned_under_its_definition(cell):
    mine, other = ([ToolSpec(name="find", description=text, input_schema={})] for text in "ab")
    paused = await cell.execute("find()", client_tools=mine)
    await cell.answer(paused.id, {paused.pending[0].call_id: '{"id": 1}'})
    assert await returns(cell, "find", client_tools=mine) == "{id: int}"
    assert await returns(cell, "find", client_tools=other) == ""


async def test_tenants_beyond_the_cache_are_read_again(cell, monkeypatch):
    monkeypatch.setattr(learned_shapes, "_MAX_CACHED_TENANTS", 1)
    for grant in (ACME, OTHER):
        await cell.execute(ROWS, grant=grant)
        await cell.catalog(grant=grant)
    assert await returns(cell, "rows", ACME) == f"list[{ROW}]"
    assert len(cell._shapes._cache) == 1


async def test_an_outage_fails_no_run_and_no_listing(make_cell, shop, store_url, monkeypatch):
    monkeypatch.setattr(connections, "BUSY_SECONDS", 0.2)
    monkeypatch.setattr(learned_shapes, "REFRESH", 0)
    cell = await make_cell(shop.toml(), store=store_url)
    await cell.execute(ROWS)
    known = await returns(cell, "rows")
    with outage(store_url):
        result = await cell.execute(f"{answer([1])}; describe_tool('shop.rows')")
        assert known in result.result
        assert (await returns(cell, "rows"), await returns(cell, "text")) == (known, "")

    async def learns():
        await cell.execute(answer([1]))
        return await returns(cell, "text")

    assert await until(learns) == "list[int]"


async def test_a_damaged_shape_is_learned_again(make_cell, cell, shop):
    await cell.execute(ROWS)
    await cell.close()
    sql(cell.settings.store, "UPDATE toolcell_notes SET value = x'7b'")
    again = await make_cell(shop.toml(), store=cell.settings.store)
    assert await returns(again, "rows") == ""
    await again.execute(ROWS)
    assert await returns(again, "rows") == f"list[{ROW}]"
