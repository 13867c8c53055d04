"""A server that is killed or stalled at each point around a write."""

import asyncio
import signal
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

from tests.faults.books import LEASE, RULES, audit, kind_of, statuses
from tests.faults.server import Server
from tests.waiting import until

pytestmark = pytest.mark.slow

# The second write shows whether a run goes on when it should not.
SCRIPTS = {
    "plain": "send_email('first')\nsend_email('second')",
    "approved": "refund('first', 5)\nsend_email('second')",
}
each_kind = pytest.mark.parametrize("kind", SCRIPTS)


@pytest.fixture(scope="module")
async def pair(lasting_store, shop_server, tmp_path_factory):
    folder, toml = tmp_path_factory.mktemp("crashes"), shop_server.toml(extra=RULES)
    program = sys.executable, Path(__file__).with_name("tripwire.py"), folder / "orders"
    options = {"store": lasting_store, "lease": LEASE, "env": {"TOOLCELL_SHARED_STORE": "1"}}
    async with (
        Server(folder / "victim", toml, program=program, **options) as victim,
        Server(folder / "replica", toml, **options) as replica,
    ):
        yield victim, replica, folder / "orders"


async def trip(pair, kind, order, session):
    """Start a run that will fail as ordered. Gives its request in flight, and its first answer."""
    victim, _, orders = pair
    orders.write_text(order)
    paused, asking = None, victim.submit(SCRIPTS[kind], key=session, session=session)
    if kind == "approved":
        paused = (await asking).ok()
        asking = victim.approve(paused)
    return asyncio.create_task(asking), paused


async def retry(server, kind, session):
    async def answered():
        answer = await server.submit(SCRIPTS[kind], key=session, session=session)
        return answer.status != 409 and answer.ok()

    return await until(answered)


async def run_afresh(server, shop, kind, session, first):
    """A run that logged no write gave up its key, and its approval went with it."""
    again = await retry(server, kind, session)
    assert again["id"] != first["id"]
    if kind == "approved":
        assert (again["status"], shop.writes()) == ("paused", [])
        again = (await server.approve(again)).ok()
    assert again["status"] == "ok"


@each_kind
@pytest.mark.parametrize(
    ("point", "logged", "arrived"),
    [
        ("before_intent", [], 0),
        ("after_intent", ["unknown"], 0),
        ("after_send", ["unknown"], 1),
        ("after_outcome", ["ok"], 1),
    ],
)
async def test_killed_then_restarted_and_retried(pair, shop, session, kind, point, logged, arrived):
    victim = pair[0]
    asking, paused = await trip(pair, kind, f"{point} SIGKILL", session)
    with pytest.raises(aiohttp.ClientError):
        await asking
    assert await victim.process.wait() == -signal.SIGKILL
    await victim.restart()

    (first,) = await victim.runs(f"session={session}")
    if paused:
        assert (await victim.approve(paused)).status == 409
    if logged:
        again = await retry(victim, kind, session)
        assert (again["id"], kind_of(again)) == (first["id"], "interrupted")
        assert [call["status"] for call in again["calls"]] == logged
    else:
        await run_afresh(victim, shop, kind, session, first)
        arrived += 2
    record = await victim.record(first)
    assert (kind_of(record["result"]), statuses(record)) == ("interrupted", logged)
    assert await audit(victim, shop, session) == arrived


@each_kind
@pytest.mark.parametrize(
    ("point", "meanwhile", "at_last", "arrived"),
    [
        ("before_intent", [], [], 2),
        ("after_intent", ["unknown"], ["cancelled"], 0),
        ("before_send", ["unknown"], ["ok"], 1),
        ("after_send", ["unknown"], ["ok"], 1),
    ],
)
async def test_stalled_past_its_lease(
    pair, shop, session, kind, point, meanwhile, at_last, arrived
):
    """Past the last look at the lease a write still leaves, but it was logged and holds the key."""
    victim, replica, _ = pair
    asking, _ = await trip(pair, kind, f"{point} SIGSTOP", session)
    try:
        await until(lambda: psutil.Process(victim.process.pid).status() == psutil.STATUS_STOPPED)
        (first,) = await replica.runs(f"session={session}")
        record = await replica.ended(first)
        assert (kind_of(record["result"]), statuses(record)) == ("interrupted", meanwhile)
        if meanwhile:
            assert (await retry(replica, kind, session))["id"] == first["id"]
        else:
            await run_afresh(replica, shop, kind, session, first)
    finally:
        victim.process.send_signal(signal.SIGCONT)

    assert kind_of((await asking).ok()) == "interrupted"
    record = await victim.record(first)
    assert (kind_of(record["result"]), statuses(record)) == ("interrupted", at_last)
    assert await audit(victim, shop, session) == arrived
    assert (await victim.run("send_email('after the stall')"))["status"] == "ok"


async def test_only_the_dead_servers_run_is_interrupted(pair, shop, session):
    victim, replica, _ = pair
    code = "send_email(inputs['to'])\nwhile not stats()['running']:\n    await asyncio.sleep(0.2)"
    doomed, living = (
        asyncio.create_task(server.run(code, inputs={"to": to}, session=session + to))
        for server, to in ((victim, "a"), (replica, "b"))
    )
    await until(lambda: len(shop.writes()) == 2)
    await victim.restart()
    with pytest.raises(aiohttp.ClientError):
        await doomed

    (dead,), (live,) = [await victim.runs(f"session={session}{to}") for to in "ab"]
    assert kind_of((await victim.ended(dead))["result"]) == "interrupted"
    assert (await victim.record(live))["result"]["status"] == "running"
    release = asyncio.create_task(victim.run("hang()"))
    assert (await living)["status"] == "ok"
    release.cancel()
    await victim.has_running(0)


async def test_a_paused_run_outlives_a_kill(pair, shop, session, engine):
    victim = pair[0]
    code = "send_email('before')\nrefund('o1', 5)['amount']"
    paused = await victim.run(code, engine=engine, session=session)
    await victim.restart()
    assert (await victim.approve(paused)).ok()["result"] == 5
    assert await audit(victim, shop, session) == 2
