import asyncio

import pytest

from tests.databases import sql
from tests.store.samples import YES, approval, ended, later, paused, race, record, running, write
from tests.waiting import until
from toolcell.contract import Decision
from toolcell.record import Record
from toolcell.store import Conflict, Lease, LeaseLost


def lapse(url, run):
    sql(url, f"UPDATE toolcell_runs SET deadline = 1 WHERE id = '{run.id}'")


def status(url, run):
    return sql(url, f"SELECT status FROM toolcell_runs WHERE id = '{run.id}'")[0][0]


def loss_of(lease):
    loss = asyncio.get_running_loop().create_future()
    lease.on_lost = loss.set_result
    return asyncio.wait_for(loss, 30)


async def test_racing_requests_with_one_key_begin_once(stores):
    outcomes = await asyncio.gather(*(s.begin(record("running"), key="k") for s in stores * 4))
    [lease] = [outcome for outcome in outcomes if isinstance(outcome, Lease)]
    repeats = [outcome for outcome in outcomes if isinstance(outcome, Record)]
    assert [(r.id, r.result.status) for r in repeats] == [(lease.run_id, "running")] * 11
    with pytest.raises(Conflict, match="another request"):
        await stores[0].begin(record("running"), key="k", body_digest="other")
    assert isinstance(await stores[0].begin(record("running", tenant="acme"), key="k"), Lease)
    with pytest.raises(Conflict, match="already begun"):
        await stores[0].begin(repeats[0])


@pytest.mark.parametrize("wrote", [False, True])
@pytest.mark.parametrize("died", [False, True])
async def test_an_interruption_frees_the_key_only_before_a_write(stores, store_url, wrote, died):
    run, lease = await running(stores[0], key="k")
    if wrote:
        await stores[0].log_write_intent(lease, write())
    if died:
        lapse(store_url, run)
    else:
        await stores[0].finish(lease, ended(run, "interrupted"))
    retries = await asyncio.gather(*(s.begin(record("running"), key="k") for s in stores))
    assert sum(isinstance(retry, Lease) for retry in retries) == (0 if wrote else 1)
    found = await stores[1].get(run.id, tenant=None)
    assert found.result.error.kind == "interrupted"
    assert [call.status for call in found.result.calls] == ["unknown"] * wrote


async def test_a_lapsed_run_is_ended_and_a_live_one_is_renewed(replica, store_url):
    owner, other = await replica(lease=2), await replica(lease=2)
    live, kept = await running(owner)
    dead, dropped = await running(owner)
    await owner.log_write_intent(dropped, write())
    del dropped
    await until(lambda: status(store_url, dead) == "error")
    assert (status(store_url, live), kept.valid()) == ("running", True)
    await owner.settle(dead.id, "c1", "ok")
    result = (await other.get(dead.id, tenant=None)).result
    assert (result.error.kind, result.calls[0].status, result.usage.writes) == (
        "interrupted",
        "ok",
        1,
    )


async def test_a_holder_that_was_replaced_can_do_nothing(store, store_url):
    run, lease = await running(store)
    loss = loss_of(lease)
    lapse(store_url, run)
    assert await loss == "lost"
    for late in (
        store.log_write_intent(lease, write()),
        store.allow(lease, approval()),
        store.pause(lease, run, b"", [], later()),
        store.finish(lease, ended(run)),
    ):
        with pytest.raises(LeaseLost):
            await late
    assert (await store.get(run.id, tenant=None)).result.error.kind == "interrupted"


async def test_the_lease_from_before_a_pause_does_not_act_on_the_resumed_run(store):
    run, first = await running(store)
    await store.pause(first, run, b"", [], later())
    second, _, _ = await store.resume(run.id, [], by=None)
    with pytest.raises(LeaseLost):
        await store.finish(first, ended(run))
    assert (first.valid(), second.valid()) == (False, True)
    await store.log_write_intent(second, write())


async def test_a_cancel_reaches_the_holder_on_another_replica(store, replica):
    run, lease = await running(store)
    loss = loss_of(lease)
    assert (await (await replica()).cancel(run.id)).result.status == "running"
    assert await loss == "cancelled"
    with pytest.raises(LeaseLost, match="cancelled"):
        await store.log_write_intent(lease, write())
    with pytest.raises(Conflict, match="cancelled"):
        await store.pause(lease, run, b"", [], later())
    await store.finish(lease, ended(run, "cancelled"))
    with pytest.raises(Conflict):
        await store.cancel(run.id)


@pytest.mark.parametrize("kind", ["cancelled", "expired"])
async def test_ending_a_pause_clears_what_waited(store, kind):
    run = await paused(store, seconds=-5 if kind == "expired" else 60)
    if kind == "cancelled":
        await store.cancel(run.id)
    with pytest.raises(Conflict):
        await store.resume(run.id, YES, by=None)
    found = await store.get(run.id, tenant=None)
    assert (found.result.error.kind, found.result.pending) == (kind, [])
    assert [call.status for call in found.result.calls] == ["cancelled"]
    assert found.ended_at is not None
    assert await store.state(run.id) is None


async def test_a_resume_with_one_bad_decision_changes_nothing(store, store_url):
    run = await paused(store, ["c1", "old"])
    sql(store_url, "UPDATE toolcell_approvals SET expires_at = 1 WHERE call_id = 'old'")
    for bad in ("absent", "old", "c1"):
        with pytest.raises(Conflict):
            await store.resume(run.id, [*YES, Decision(bad, True)], by=None)
    found = await store.get(run.id, tenant=None)
    assert (found.result.status, found.approvals[0].state) == ("paused", "waiting")


@pytest.mark.parametrize("replayable", [False, True])
async def test_a_dry_run_is_applied_once(stores, replayable):
    plan = record(mode="dry_run")
    plan.replayable = replayable
    stores[0].add(plan, b"plan")
    with pytest.raises(Conflict):
        await running(stores[0], applies=plan.id, tenant="acme")
    [(run, _)] = await race([running(s, applies=plan.id) for s in stores * 2], Conflict)
    assert (await stores[1].get(plan.id, tenant=None)).applied_by == run.id
    assert await stores[1].state(plan.id) == (b"plan" if replayable else None)
    with pytest.raises(Conflict, match="not a finished dry run"):
        await running(stores[0], applies=run.id)
