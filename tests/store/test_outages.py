import asyncio

import pytest

from tests.databases import connect, outage, sql
from tests.store.samples import ended, record, running, write
from tests.waiting import until
from toolcell.store import Store, Unavailable, connections, database


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(connections, "BUSY_SECONDS", 0.2)


async def test_an_outage_refuses_writes_and_loses_nothing(store, store_url):
    run, lease = await running(store)
    await store.log_write_intent(lease, write())
    added = record()
    with outage(store_url):
        with pytest.raises(Unavailable) as refusal:
            await store.log_write_intent(lease, write("c2"))
        with pytest.raises(Unavailable):
            await running(store)
        await store.settle(run.id, "c1", "ok")
        await store.finish(lease, ended(run))
        store.add(added)
        assert not store.healthy
        assert await store.get(added.id, tenant=None) == added
    assert "\n" not in str(refusal.value)
    await until(lambda: store.healthy and not store.queued)
    assert sql(store_url, "SELECT status FROM toolcell_runs") == [("ok",), ("ok",)]
    assert sql(store_url, "SELECT call_id, status FROM toolcell_writes") == [("c1", "ok")]


async def test_a_lease_lapses_in_an_outage_and_an_idle_store_recovers(replica, store_url):
    store = await replica(lease=1.5)
    _, lease = await running(store)
    losses = []
    lease.on_lost = losses.append
    with outage(store_url):
        await until(lambda: losses and not store.healthy)
    await until(lambda: store.healthy)
    assert (losses, lease.valid()) == (["lost"], False)


async def test_a_delayed_result_replaces_the_interruption(store, replica, store_url, monkeypatch):
    run, lease = await running(store)
    other = await replica()
    back = asyncio.Event()
    flush = store.flush

    async def flush_when_back():
        await back.wait()
        await flush()

    monkeypatch.setattr(store, "flush", flush_when_back)
    with outage(store_url):
        await store.finish(lease, ended(run))
    sql(store_url, "UPDATE toolcell_runs SET deadline = 1")
    await other.get(run.id, tenant=None)
    await until(lambda: sql(store_url, "SELECT status FROM toolcell_runs") == [("error",)])
    back.set()
    await until(lambda: not store.queued)
    assert (await other.get(run.id, tenant=None)).result.status == "ok"


async def test_closing_in_an_outage_says_what_is_lost(store, store_url, caplog):
    with outage(store_url):
        store.add(record())
        await store.close()
    assert "1 records and outcomes were not stored" in caplog.text


@pytest.mark.postgres
async def test_a_locked_run_delays_no_other(postgres_url, monkeypatch):
    async with Store(postgres_url, lease=2) as store:
        stuck, stuck_lease = await running(store)
        _, live = await running(store)
        dead, _ = await running(store)
        del _
        with connect(postgres_url) as blocker, blocker.transaction():
            blocker.execute("SELECT 1 FROM toolcell_runs WHERE id = %s FOR UPDATE", [stuck.id])
            monkeypatch.setattr(database, "TIMEOUT", 1)
            with pytest.raises(Unavailable, match="did not answer"):
                await store.log_write_intent(stuck_lease, write())
            ended_runs = "SELECT id FROM toolcell_runs WHERE status = 'error'"
            await until(lambda: sql(postgres_url, ended_runs) == [(dead.id,)])
            assert live.valid()
    assert sql(postgres_url, "SELECT * FROM toolcell_writes") == []
