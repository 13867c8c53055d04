"""Two server processes on one store."""

import asyncio
from collections import Counter

import pytest

from tests.faults.books import audit, kind_of
from tests.faults.server import Server
from tests.waiting import until

pytestmark = pytest.mark.slow

RULES = """
[servers.shop.tools.send_email]
approval = false
[servers.shop.tools.slow_write]
approval = false
quota = "7/day"
"""


@pytest.fixture(scope="module")
async def both(lasting_store, shop_server, tmp_path_factory):
    folder, toml = tmp_path_factory.mktemp("replicas"), shop_server.toml(extra=RULES)
    options = {"store": lasting_store, "env": {"TOOLCELL_SHARED_STORE": "1"}}
    async with (
        Server(folder / "one", toml, **options) as one,
        Server(folder / "other", toml, **options) as other,
    ):
        yield one, other
        assert one.logged("error") + other.logged("error") == []


async def test_a_run_pauses_on_one_and_resumes_on_the_other(both, shop, session, engine):
    one, other = both
    code = """
import random
seen = [tick(), random.random()]
print(seen)
send_email(str(seen))
refund('first', 5)
refund('second', 6)
seen
"""
    paused = await one.run(code, engine=engine, session=session)
    again = (await other.approve(paused)).ok()
    assert [call["arguments"]["order_id"] for call in again["pending"]] == ["second"]
    done = (await one.approve(again)).ok()
    assert (done["status"], done["stdout"]) == ("ok", paused["stdout"])
    assert shop.writes()[0]["arguments"]["to"] == str(done["result"])
    assert (await other.run("tick()"))["result"] == done["result"][0] + 1
    assert await audit(other, shop, session) == 3


async def test_racing_approvals_write_once(both, shop, session, engine):
    for turn in range(5):
        paused = await both[0].run(f"refund('o{turn}', 5)", engine=engine, session=session)
        answers = await asyncio.gather(*(server.approve(paused) for server in both * 4))
        assert Counter(answer.status for answer in answers) == {200: 1, 409: 7}
    assert await audit(both[1], shop, session) == 5


async def test_an_approval_that_races_a_cancel_writes_only_if_logged(both, shop, session):
    one, other = both
    for turn in range(5):
        paused = await one.run(f"refund('o{turn}', 5)", session=session)
        answers = await asyncio.gather(one.approve(paused), other.act(paused, "cancel"))
        assert {answer.status for answer in answers} in ({200}, {200, 409})
        assert kind_of((await other.ended(paused))["result"]) in (None, "cancelled")
    await audit(one, shop, session)


async def test_racing_applies_write_once(both, shop, session):
    plan = await both[0].run("refund('o1', 5)", mode="dry_run", session=session)
    answers = await asyncio.gather(*(server.act(plan, "apply") for server in both[::-1] * 4))
    assert Counter(answer.status for answer in answers) == {200: 1, 409: 7}
    assert await audit(both[0], shop, session) == 1


async def test_racing_retries_run_once(both, shop, session):
    asking = (server.submit("send_email('a')", key="k", session=session) for server in both * 8)
    answers = await asyncio.gather(*asking)
    assert len({answer.ok()["id"] for answer in answers if answer.status != 409}) == 1
    assert await audit(both[0], shop, session) == 1


async def test_a_quota_holds(both, shop, session):
    results = await asyncio.gather(
        *(one.run(f"slow_write(0, '{n}')", session=session) for n, one in enumerate(both * 12))
    )
    assert Counter(map(kind_of, results)) == {None: 7, "denied": 17}
    assert await audit(both[0], shop, session) == 7


async def test_one_cancels_what_the_other_runs(both, shop, session):
    one, other = both
    code = "send_email('a')\nawait asyncio.sleep(50)\nsend_email('b')"
    running = asyncio.create_task(one.run(code, session=session))
    await until(shop.writes)
    (run,) = await other.runs(f"session={session}")
    (await other.act(run, "cancel")).ok()
    assert kind_of(await running) == "cancelled"
    assert await audit(other, shop, session) == 1
