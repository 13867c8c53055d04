"""Runs that compete: beside heavy jobs, by the thousand, and for cores."""

import asyncio
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import aiohttp

from bench.speed import jobs, processes
from bench.speed.measure import Row, check, interleave, sampler
from bench.speed.trivial import execute
from tests.servers.launch import Shop
from toolcell.limits import GIB

_WAITING = 1000
_SPIN = "total = 0\nfor i in range(1_000_000):\n    total += i % 7\ntotal"


async def tail(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    answer = jobs.overdue(jobs.open_orders())
    with (
        processes.listening([*processes.ORDERS, "--transport", "http"]) as (upstream, _),
        processes.served(processes.reading("orders", upstream)) as (url, _),
    ):
        async with aiohttp.ClientSession(url) as http:
            trivial = sampler(partial(execute, http, "print(1)"), "1\n", 0.005)

            async def beside_jobs(count: int) -> list[float]:
                sampling = asyncio.ensure_future(trivial(count))
                while not sampling.done():
                    check(await execute(http, jobs.OURS["one call"]), answer)
                return await sampling

            took = await interleave({"idle": trivial, "busy": beside_jobs}, rounds, 200)
    busy, idle = took["busy"], took["idle"]
    work = "A trivial run's p99 while 50,000-row jobs run"
    yield Row(work, str(busy), f"its idle median: {idle}", busy.p99 / idle.median)


def _pss(pid: int) -> int:
    return sum(process.memory_full_info().pss for process in processes.with_workers(pid))


async def waiting(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Shop(Path(folder), "stdio") as shop,
        processes.served(shop.toml()) as (url, pid),
    ):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            idle = _pss(pid)
            runs = asyncio.gather(*(execute(http, "slow(10)['peak']") for _ in range(_WAITING)))
            most = 0
            while not runs.done():
                most = max(most, await asyncio.to_thread(_pss, pid))
                await asyncio.wait([runs], timeout=2)
            peaks = await runs
    check([peak for peak in peaks if not isinstance(peak, int)], [])
    work = f"{_WAITING:,} Wasm runs waiting on a 10 s tool"
    yield Row(f"{work}: overlap", f"{max(peaks):,}", f"{_WAITING:,}", max(peaks) / _WAITING)
    yield Row(
        f"{work}: peak PSS", f"{most / GIB:.2f} GiB", f"idle: {idle / GIB:.2f} GiB", most / idle
    )


async def cores(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    allowed = sorted(os.sched_getaffinity(0))
    with processes.served("") as (url, pid):
        async with aiohttp.ClientSession(url) as http:

            async def on(count: int, _: int) -> list[float]:
                for process in processes.with_workers(pid):
                    for thread in process.threads():
                        with contextlib.suppress(ProcessLookupError):  # It has just ended.
                            os.sched_setaffinity(thread.id, allowed[:count])
                began = time.perf_counter()
                answers = await asyncio.gather(*(execute(http, _SPIN) for _ in range(4)))
                check(answers, [2999997] * 4)
                return [time.perf_counter() - began]

            async def native(count: int, _: int) -> list[float]:
                pinned = f"import os\nos.sched_setaffinity(0, {allowed[:count]})\n"
                code = pinned + _SPIN.replace("1_000_000", "4_000_000") + "\nprint(total)"
                began = time.perf_counter()
                answers = await asyncio.gather(
                    *(processes.output_of(sys.executable, "-c", code) for _ in range(4))
                )
                check(answers, ["11999994\n"] * 4)
                return [time.perf_counter() - began]

            contenders = {f"{f.__name__} {n}": partial(f, n) for f in (on, native) for n in (1, 2)}
            took = await interleave(contenders, rounds, 1)
    ratio = took["on 1"].median / took["on 2"].median
    yield Row("CPU-bound runs on two cores", str(took["on 2"]), f"one core: {took['on 1']}", ratio)
    one, two = took["native 1"], took["native 2"]
    yield Row(
        "The same for native Python processes",
        str(two),
        f"one core: {one}",
        one.median / two.median,
    )
