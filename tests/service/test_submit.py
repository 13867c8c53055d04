"""`submit` gives a run at once. A caller may wait for it, cancel it, or leave it to go on."""

import asyncio
from datetime import datetime

import pytest

from tests.waiting import until
from toolcell import Grant, Refused, Request, Run

WAIVED = '[servers.shop.tools."*"]\napproval = false'
HELD = "mcp.shop.refund('o1', 1)\nmcp.shop.hang()"


@pytest.fixture
async def replicas(make_cell, shop, store_url):
    toml = shop.toml(extra=WAIVED)
    return [await make_cell(toml, store=store_url, shared_store=True) for _ in range(2)]


async def test_a_run_has_its_id_before_it_starts(cell, engine):
    run = cell.submit(Request(code="6 * 7", engine=engine))
    assert isinstance(run, Run)
    assert (await cell.get(id := run.id)).result.status == "running"
    result = await run.result()
    assert (result.id, result.result) == (id, 42)
    assert await run.result() == result


async def test_a_run_has_the_inputs_that_it_was_submitted_with(cell):
    inputs, runs = {"order": {}}, []
    for id in "xyz":
        inputs["order"]["id"] = id
        runs.append(cell.submit(Request(code="inputs['order']['id']", inputs=inputs)))
    assert [(await run.result()).result for run in runs] == ["x", "y", "z"]


async def test_a_run_goes_on_when_its_waiter_is_cancelled(cell):
    run = cell.submit("mcp.shop.slow(0.2, 'late')['value']")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result(), 0.01)
    assert (await cell.get(run.id, wait=30)).result.result == "late"


async def test_a_run_cancelled_at_once_calls_nothing(cell, shop, engine):
    run = cell.submit(Request(code=HELD, engine=engine))
    run.cancel()
    result = await run.result()
    assert (result.error.kind, result.calls, shop.writes()) == ("cancelled", [], [])


async def test_a_cancelled_run_reports_its_writes(cell, shop, engine):
    run = cell.submit(Request(code=HELD, engine=engine))
    await until(lambda: len(run.calls) == 2)
    run.cancel()
    result = await run.result()
    assert (result.error.kind, result.usage.writes, len(shop.writes())) == ("cancelled", 1, 1)


async def test_another_replica_waits_for_a_run_and_cancels_it(replicas):
    here, there = replicas
    run = here.submit("mcp.shop.hang()", store_first=True)
    assert (await run.stored()).status == "running"
    assert (await there.get(run.id, wait=0.05)).result.status == "running"
    waiting = asyncio.create_task(there.get(run.id, wait=60))
    await there.cancel(run.id)
    assert (await waiting).result.error.kind == "cancelled"
    assert (await run.result()).error.kind == "cancelled"


async def test_a_reused_key_gives_the_first_run(cell, shop):
    code = "mcp.shop.refund('o1', 1)"
    first = await cell.execute(code, idempotency_key="submitted twice")
    again = cell.submit(code, idempotency_key="submitted twice")
    assert (await again.result()).id == again.id == first.id
    assert len(shop.writes()) == 1


async def test_nothing_runs_if_before_start_raises(cell, shop):
    async def refuse(id):
        raise Refused(409, id)

    run = cell.submit("mcp.shop.refund('o1', 1)", before_start=refuse)
    with pytest.raises(Refused, match=run.id):
        await run.result()
    assert shop.writes() == []


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("inputs", "x"),
        ("inputs", [1]),
        ("inputs", {"a": object()}),
        ("code", 1),
        ("code", b"1"),
        ("limits", "x"),
        ("limits", {1: 1}),
        ("engine", "jvm"),
        ("mode", "dryrun"),
        ("seed", "1"),
        ("session", 1),
        ("policy", 1),
        ("now", "today"),
        ("now", datetime(2026, 1, 1)),
        ("output_schema", "object"),
    ],
)
async def test_a_field_of_the_wrong_type_is_refused(cell, field, value):
    with pytest.raises(Refused) as refused:
        await cell.execute(Request(**{"code": "1", field: value}))
    assert (refused.value.status, refused.value.field) == (400, field)


@pytest.mark.parametrize(
    "call",
    [
        lambda cell: cell.execute({"code": "1"}),
        lambda cell: cell.execute("1", grant=Grant(mode="everything")),
        lambda cell: cell.execute("1", grant=Grant(claims={"a": object()})),
        lambda cell: cell.execute("1", grant=Grant(claims="x")),
        lambda cell: cell.execute("1", grant=Grant(policy=[1])),
        lambda cell: cell.execute("1", grant=None),
        lambda cell: cell.execute("1", idempotency_key=1),
        lambda cell: cell.execute("1", client_tools=["weather"]),
        lambda cell: cell.get(1),
        lambda cell: cell.get("ex_1", wait=-1),
        lambda cell: cell.list({"limit": 1}),
    ],
)
async def test_an_argument_of_the_wrong_type_is_refused(cell, call):
    with pytest.raises(Refused) as refused:
        await call(cell)
    assert refused.value.status == 400
