"""A dry run plans writes, and `apply` approves exactly those."""

import pytest

from toolcell import Grant, Refused, Request

KEYED = '[servers.shop.tools.refund]\napproval = false\nbind_arguments.reason = "idempotency_key"'


@pytest.fixture
async def cell(make_cell, shop, store_url):
    return await make_cell(shop.toml(extra=KEYED), store=store_url)


@pytest.fixture
def plan(cell, engine):
    return lambda code: cell.execute(Request(code=code, mode="dry_run", engine=engine))


async def test_apply_sends_the_planned_writes_once(cell, plan, shop):
    code = "import random\nfor _ in 'ab':\n    refund('a', add(1, 2))\n"
    code += "send_email(str(random.random()))"
    dry = await plan(code)
    planned = [call.arguments for call in dry.calls if call.status == "planned"]
    assert (dry.status, len(planned), shop.writes()) == ("ok", 3, [])

    applied = await cell.apply(dry.id)
    assert (applied.status, applied.warnings) == ("ok", [])
    assert [write["arguments"] for write in shop.writes()] == planned
    assert (await cell.get(dry.id)).applied_by == applied.id
    with pytest.raises(Refused, match="already applied"):
        await cell.apply(dry.id)
    assert len(shop.writes()) == 3


async def test_a_write_that_was_not_planned_pauses(cell, plan, shop):
    applied = await cell.apply((await plan("refund('a', 1)\nrefund('b', tick())")).id)
    assert (applied.status, applied.pending[0].arguments["order_id"]) == ("paused", "b")
    assert len(shop.writes()) == 1


@pytest.mark.parametrize("use", ["r['id']", "r.get('id')", "send_email('a', f'Done: {r}')"])
async def test_a_planned_write_has_no_result(plan, use):
    error = (await plan(f"r = refund('a', 1)\n{use}")).error
    assert (error.kind, error.line) == ("unsupported", 2)
    assert "planned write" in error.message


async def test_an_agent_cannot_apply_its_own_plan(cell, plan):
    with pytest.raises(Refused, match="approve"):
        await cell.apply((await plan("refund('a', 1)")).id, grant=Grant())


async def test_paging_through_a_planned_write_is_a_clear_error(make_cell, shop, engine):
    cell = await make_cell(shop.toml(write=["list_rows"]))
    code = "list(paginate(mcp.shop.list_rows))"
    error = (await cell.execute(Request(code=code, engine=engine, mode="dry_run"))).error
    assert (error.kind, error.line) == ("unsupported", 1)
    assert "planned write" in error.message
