"""What is kept of a run, who may read it, and replaying it."""

import pytest

from toolcell import Decision, Filter, Grant, Refused, Request, Settings, Toolcell, parse_policy


async def test_a_record_can_be_read_at_once_and_holds_no_raw_result(make_cell, shop, store_url):
    cell = await make_cell(shop.toml(), store=store_url)
    code = "get_order('A1')['status']"
    result = await cell.execute(Request(code=code, session="s"), grant=Grant(subject="agent"))
    record = await cell.get(result.id)
    assert (record.request.code, record.grant.subject) == (code, "agent")
    assert record.policy_digest == cell.policy_for(None).digest
    assert record.sandbox.build
    assert record.result.calls[0].arguments == {"order_id": "A1"}
    assert record.result.calls[0].bytes == result.usage.bytes_read > 0
    assert "120.50" not in repr(record)
    with pytest.raises(Refused, match="full"):
        await cell.replay(result.id)


@pytest.mark.parametrize(
    ("subject", "tenant", "scope", "sees"),
    [
        ("agent", "acme", "execute", {"ok", "paused"}),
        ("other", "acme", "execute", set()),
        ("other", "acme", "approve", {"paused"}),
        ("other", "acme", "audit", {"ok", "paused"}),
        ("agent", "zeta", "audit", set()),
        ("agent", None, "audit", set()),
    ],
)
async def test_who_sees_a_record(make_cell, shop, store_url, subject, tenant, scope, sees):
    cell = await make_cell(shop.toml(), store=store_url)
    owner = Grant(subject="agent", tenant="acme")
    results = [await cell.execute(code, grant=owner) for code in ("1", "refund('a', 1)")]
    grant = Grant(subject=subject, tenant=tenant, scopes=frozenset({scope}))
    assert {run.status for run in (await cell.list(Filter(), grant=grant)).executions} == sees
    for result in results:
        if result.status in sees:
            assert (await cell.get(result.id, grant=grant)).id == result.id
        else:
            with pytest.raises(Refused, match="no such run"):
                await cell.get(result.id, grant=grant)


@pytest.mark.parametrize(
    "ending", ["tick()", "fail()", "while True: tick()", "rows(5000)", "print('x' * 9999)"]
)
async def test_a_full_record_replays_with_no_server(make_cell, shop, store_url, engine, ending):
    cell = await make_cell('record = "full"\n' + shop.toml(), store=store_url)
    code = f"""
import random, time
print(await asyncio.gather(slow(0.05), tick()), list(paginate(list_rows, n=3, limit=2)))
await asyncio.sleep(0.01)
print(refund('a', 1), random.random(), time.time())
{ending}
"""
    limits = {"tool_calls": 9, "rows": 1000, "output": 2000}
    paused = await cell.execute(Request(code=code, engine=engine, limits=limits))
    done = await cell.resume(paused.id, [Decision(paused.pending[0].call_id, True)])
    await cell.close()

    again = await (await make_cell(store=store_url)).replay(done.id)
    assert (again.stdout, again.result, again.error) == (done.stdout, done.result, done.error)
    assert again.warnings == done.warnings
    assert engine == "monty" or again.usage.fuel == done.usage.fuel
    assert len(shop.writes()) == 1


async def test_an_answer_that_came_after_the_timeout_is_not_replayed(make_cell, shop, engine):
    waived = "[servers.shop.tools.slow_write]\napproval = false"
    cell = await make_cell('record = "full"\n' + shop.toml(extra=waived))
    request = Request(code="slow_write(2.5)\nprint('after')", engine=engine, limits={"timeout": 2})
    late = await cell.execute(request)
    again = await cell.replay(late.id)
    assert (again.error, again.stdout, late.error.limit) == (late.error, "", "timeout")


async def test_a_policy_goes_by_the_name_that_it_is_given(shop, tmp_path):
    policies = {
        "reads": parse_policy(shop.toml(read=["add"], write=[])),
        "all": parse_policy(shop.toml()),
    }
    async with Toolcell(policies, Settings(store=f"sqlite:///{tmp_path}/runs.db")) as cell:
        result = await cell.execute(Request(code="mcp.shop.tick()", policy="reads"))
        assert result.error.kind == "denied"
        assert (await cell.get(result.id)).request.policy == "reads"


@pytest.mark.parametrize(
    "call",
    [
        "call_tool(secret)",
        "call_tool('shop.' + secret)",
        "call_tool(secret + '.add')",
        "add(**{secret: 1})",
        "add(secret, 1)",
        "task = asyncio.create_task(call_tool(secret))\nraise ValueError",
    ],
)
async def test_a_secret_input_is_hidden_in_a_call_that_failed(run, cell, call):
    result = await run(f"secret = inputs['password']\n{call}", inputs={"password": "hunter22"})
    record = await cell.get(result.id)
    assert (result.status, len(record.result.calls)) == ("error", 1)
    assert "hunter22" not in repr(record)


@pytest.mark.parametrize("arguments", ["'A1'", "1, 2, 3"])
async def test_a_secret_input_does_not_hide_the_name_of_an_allowed_tool(run, cell, arguments):
    result = await run(f"get_order({arguments})", inputs={"password": "get_order"})
    assert (await cell.get(result.id)).result.calls[0].tool == "get_order"
