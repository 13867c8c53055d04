import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.databases import sql
from tests.store.samples import Quota, running, write
from tests.waiting import until
from toolcell.store import Lease, QuotaExceeded, Store

pytestmark = pytest.mark.slow


@pytest.fixture
def act():
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "tests.store.actor", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


async def line(process):
    return (await asyncio.to_thread(process.stdout.readline)).strip()


async def stopped(process):
    await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


async def interrupted(store, run_id):
    async def ended():
        return (await store.get(run_id, tenant=None)).result.error

    assert (await until(ended)).kind == "interrupted"
    return await store.get(run_id, tenant=None)


def test_processes_that_start_together_migrate_once_and_share_keys_and_quotas(store_url, act):
    crowd = [act("crowd", store_url) for _ in range(4)]
    for process in crowd:
        assert process.stdout.readline() == "ready\n"
    for process in crowd:
        print(file=process.stdin, flush=True)
    scores = [map(int, process.stdout.readline().split()) for process in crowd]
    assert [sum(column) for column in zip(*scores, strict=True)] == [1, 12]
    assert sql(store_url, "SELECT count(*) FROM toolcell_writes") == [(12,)]
    assert sql(store_url, "SELECT count(*) FROM toolcell_runs WHERE status = 'ok'") == [(40,)]


async def test_killed_inside_the_intent_leaves_no_trace_of_it(store, store_url, act):
    process = act("signal_self", store_url, "SIGKILL", "inside")
    assert (await interrupted(store, await line(process))).writes == []
    _, lease = await running(store, key="k")
    assert isinstance(lease, Lease)
    await store.log_write_intent(lease, write(), quotas=[Quota(count=1)])


async def test_killed_after_the_intent_keeps_the_write_the_key_and_the_quota(store, store_url, act):
    process = act("signal_self", store_url, "SIGKILL", "after")
    found = await interrupted(store, await line(process))
    assert [call.status for call in found.result.calls] == ["unknown"]
    assert (await running(store, key="k"))[1] == found
    _, lease = await running(store)
    with pytest.raises(QuotaExceeded):
        await store.log_write_intent(lease, write(), quotas=[Quota(count=1)])


async def test_stalled_past_its_lease_after_the_intent_does_not_send(store, store_url, act):
    process = act("signal_self", store_url, "SIGSTOP", "after")
    run_id = await line(process)
    await interrupted(store, run_id)
    process.send_signal(signal.SIGCONT)
    assert await line(process) == "refused"
    assert await asyncio.to_thread(process.wait, 30) == 0
    assert (await store.get(run_id, tenant=None)).writes[0].status == "cancelled"


@pytest.mark.postgres
async def test_stalled_inside_the_intent_loses_its_locks(postgres_url, act):
    async with Store(postgres_url) as store:
        process = act("signal_self", postgres_url, "SIGSTOP", "inside")
        run_id = await line(process)
        await stopped(process)
        _, lease = await running(store)
        await store.log_write_intent(lease, write(), quotas=[Quota(count=1)])
        assert (await interrupted(store, run_id)).writes == []
        process.send_signal(signal.SIGCONT)
        assert await line(process) == "refused"


async def test_a_full_disk_refuses_writes_until_there_is_room(tmp_path, act):
    url = f"sqlite:///{tmp_path}/store.db"
    process = act("fill", url)
    assert await line(process) == "refused False"
    assert await asyncio.to_thread(process.wait, 30) == 0
    assert sql(url, "SELECT call_id FROM toolcell_writes") == [("kept",)]
    assert sql(url, "SELECT count(*) FROM toolcell_runs") == [(2,)]
