"""What an earlier release left waiting can be approved and applied by this one."""

import pytest

from tests.databases import connect
from tests.faults.freeze import ANN, FROZEN, service
from toolcell import Decision, Grant, Refused
from toolcell.record import Filter

BOB = Grant(subject="bob", tenant=ANN.tenant, scopes=frozenset({"approve", "audit"}))


@pytest.fixture(scope="module", params=["1"])
async def thawed(request, tmp_path_factory):
    cell, shop = service(tmp_path_factory.mktemp("thawed"))
    with connect(cell.settings.store) as connection:
        connection.executescript((FROZEN / f"{request.param}.sql").read_text(encoding="utf-8"))
    async with cell:
        yield cell, shop


async def frozen_run(cell, engine, mode):
    listing = await cell.list(Filter(session=engine, mode=mode), grant=BOB)
    return await cell.get(listing.executions[-1].id, grant=BOB)


async def test_a_paused_run_resumes_without_repeating_its_write(thawed, engine):
    cell, shop = thawed
    shop.clear()
    paused = await frozen_run(cell, engine, "write")
    (pending,) = paused.result.pending
    result = await cell.resume(paused.id, [Decision(pending.call_id, True)], grant=BOB)

    assert (result.error, result.stdout) == (None, paused.result.stdout)
    assert result.stdout.startswith("Zoë 2026 ")
    assert result.result["amount"] == 115
    assert [write["arguments"] for write in shop.writes()] == [pending.arguments]
    record = await cell.get(paused.id, grant=BOB)
    assert [(one.tool, one.status) for one in record.writes] == [
        ("send_email", "ok"),
        ("refund", "ok"),
    ]


async def test_a_dry_run_applies_as_planned_and_once(thawed, engine):
    cell, shop = thawed
    shop.clear()
    plan = await frozen_run(cell, engine, "dry_run")
    planned = [call.arguments for call in plan.result.calls if call.status == "planned"]
    result = await cell.apply(plan.id, grant=BOB)

    assert (result.status, len(planned)) == ("ok", 2)
    assert [write["arguments"] for write in shop.writes()] == planned
    with pytest.raises(Refused, match="already applied"):
        await cell.apply(plan.id, grant=BOB)
