"""The workers: their limits, their deaths and their number."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from tests.engines.monty.driving import TableHost, job_of
from tests.processes import has_ended
from tests.waiting import until
from toolcell.engines.base import EngineUnavailable
from toolcell.engines.monty import FUEL_PER_SECOND, MontyEngine
from toolcell.limits import MIB

ROOT = Path(__file__).parents[3]
SPIN = "print('go')\nimport time\ntime.time()\nwhile True: pass"


@pytest.fixture
async def alone():
    engine = MontyEngine()
    yield engine
    await engine.close()


async def cleared(engine):
    await until(lambda: not engine._clearing)


async def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        await until(lambda: has_ended(process))


@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("while True: pass", "fuel"),
        ("7 ** (2 * 10**7)", "fuel"),
        ("'x' * 10**9", "memory"),
        ("(f := lambda: f())()", "stack"),
    ],
)
async def test_a_limit_cannot_be_caught(monty, code, limit):
    fuel = FUEL_PER_SECOND // 10
    ran = await monty(f"try:\n    {code}\nexcept: pass\necho(1)", fuel=fuel, memory=128 * MIB)
    assert (ran.failure.kind, ran.failure.limit, ran.host.calls) == ("limit", limit, [])
    assert ran.host.meter.estimated
    assert (ran.host.meter.fuel == fuel) == (limit == "fuel")
    assert (await monty("1")).value == 1


@pytest.mark.parametrize(
    "error",
    [
        "TimeoutError('feed time limit exceeded: 2s > 1s')",
        "MemoryError('memory limit exceeded: 2 bytes > 1 bytes')",
        "RecursionError('maximum recursion depth exceeded')",
        "SyntaxError('mine')",
    ],
)
async def test_a_scripts_own_error_is_not_taken_for_a_limit(monty, error):
    failure = (await monty(f"raise {error}")).failure
    assert (failure.kind, failure.exception) == ("exception", error.partition("(")[0])


async def test_a_refused_write_stops_the_script(monty):
    for code in ("while True: print('x')", "print('x' * 99)\nrefund(1)"):
        ran = await monty(code, TableHost(room=10), fuel=2**62)
        assert (ran.failure.limit, ran.host.calls) == ("output", [])


async def test_cancelling_kills_the_worker_and_fills_the_meter(alone):
    host = TableHost(room=2**62)
    task = asyncio.create_task(alone.run(job_of("while True: print(end='x')", fuel=2**62), host))
    await asyncio.wait_for(host.printed.wait(), 10)
    (pid,) = alone.pids()
    assert host.meter.location.process == pid
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await gone(pid)
    await until(lambda: not alone.pids())
    assert host.meter.fuel > 0


async def test_a_killed_worker_fails_its_own_run_alone(alone):
    host = TableHost()
    task = asyncio.create_task(alone.run(job_of(SPIN), host))
    await asyncio.wait_for(host.printed.wait(), 10)
    os.kill(*alone.pids(), signal.SIGKILL)
    failure = (await task).failure
    assert (failure.kind, "died" in failure.message) == ("interrupted", True)
    for _ in range(5):
        assert (await alone.run(job_of("1"), TableHost())).result == "1"
        await cleared(alone)
        os.kill(*alone.pids(), signal.SIGKILL)


async def test_a_worker_that_dies_while_it_is_cleared_costs_no_run(alone):
    for _ in range(5):
        assert (await alone.run(job_of("1"), TableHost())).result == "1"
        for pid in alone.pids():
            os.kill(pid, signal.SIGKILL)
            await gone(pid)


async def test_waiting_runs_block_no_other_and_leave_few_workers(alone):
    hosts = [TableHost() for _ in range(24)]
    tasks = [asyncio.create_task(alone.run(job_of("hang()"), host)) for host in hosts]
    await asyncio.wait_for(asyncio.gather(*(host.blocked.wait() for host in hosts)), 60)
    assert len(alone.pids()) == 24
    assert (await alone.run(job_of("1"), TableHost())).result == "1"
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert len(alone.pids()) <= 16


async def test_a_reused_worker_keeps_nothing(alone):
    await alone.run(job_of("import string\nstring.digits\nkept = ToolError.kept = 1"), TableHost())
    await cleared(alone)
    before = alone.pids()
    outcome = await alone.run(
        job_of("print(hasattr(ToolError, 'kept'))\nkept"), host := TableHost()
    )
    assert (alone.pids(), host.stdout, outcome.failure.exception) == (
        before,
        "False\n",
        "NameError",
    )


async def process_for(engine, tenant):
    host = TableHost()
    task = asyncio.create_task(engine.run(replace(job_of("hang()"), tenant=tenant), host))
    await asyncio.wait_for(host.blocked.wait(), 10)
    pid = host.meter.location.process
    host.release()
    assert (await task).failure is None
    await cleared(engine)
    return pid


async def test_a_process_is_reused_within_a_tenant_and_never_across(alone):
    pids = [await process_for(alone, tenant) for tenant in ("a", "b", "", "a", "b", "")]
    assert pids[:3] == pids[3:]
    assert len(set(pids)) == 3


async def test_many_tenants_leave_few_processes(alone):
    pids = [await process_for(alone, f"tenant {number}") for number in range(24)]
    assert (len(set(pids)), len(alone.pids())) == (24, 16)
    await gone(pids[0])


async def test_a_missing_worker_program_is_named(alone, monkeypatch, tmp_path):
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "absent"))
    with pytest.raises(EngineUnavailable, match="pydantic-monty"):
        await alone.start()


async def test_the_host_exits_cleanly_straight_after_a_run():
    program = (
        "import asyncio\n"
        "from tests.engines.monty.driving import TableHost, job_of\n"
        "from toolcell.engines.monty import MontyEngine\n"
        "print(asyncio.run(MontyEngine().run(job_of('echo(1)'), TableHost())).result)"
    )
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, stdout=pipe, stderr=pipe, cwd=ROOT
    )
    assert (await child.communicate(), child.returncode) == ((b"1\n", b""), 0)
