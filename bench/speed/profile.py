"""`python -m bench.speed.profile`: where the time of the benchmark's work goes. Medians, in ms."""

import asyncio
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from mcp import Client

from bench.speed import jobs, processes
from bench.speed.measure import check
from toolcell import Result, Toolcell
from toolcell.engines.base import Job
from toolcell.engines.wasm.boundary import Instance, WarmUpHost, new_linker
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.engine import encode_job
from toolcell.engines.wasm.settings import new_engine
from toolcell.limits import MIB, Limits
from toolcell.script import prepare


def report(name: str, taken: dict[str, list[float]]) -> None:
    medians = (f"{part} {statistics.median(values):.2f}" for part, values in taken.items())
    print(f"{name}:", ", ".join(medians))


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def instances() -> None:
    """The life of an instance, on one thread and with no service around it."""
    engine = new_engine()
    component, _ = load_runtime(engine)
    linker = new_linker(engine, component)
    job = encode_job(Job(script=prepare("print(1)"), limits=Limits(), seed=0))
    taken: dict[str, list[float]] = defaultdict(list)
    for _ in range(300):
        faults, began = _faults(), time.perf_counter()
        instance = Instance(linker, component)
        made, ahead = time.perf_counter(), _faults()
        outcome = instance.run(job, WarmUpHost(), memory=64 * MIB, fuel=10**9, most=MIB)
        ran = time.perf_counter()
        instance.close()
        check(outcome, b"{}")
        spans = {"make": made - began, "run": ran - made, "drop": time.perf_counter() - ran}
        for part, seconds in spans.items():
            taken[part].append(seconds * 1000)
        taken["faults ahead"].append(ahead - faults)
        taken["faults in the run"].append(_faults() - ahead)
    report("One Wasm instance", taken)


async def timed(
    name: str, work: Callable[[], Awaitable[object]], answer: object, count: int, gap: float = 0
) -> None:
    taken = defaultdict(list)
    for _ in range(count):
        await asyncio.sleep(gap)
        began, on_loop = time.perf_counter(), time.thread_time()
        result = await work()
        taken["all"].append((time.perf_counter() - began) * 1000)
        if isinstance(result, Result):
            check(result.error or result.stdout or result.result, answer)
            taken["event loop's CPU"].append((time.thread_time() - on_loop) * 1000)
            taken["sandbox"].append(result.usage.sandbox_ms)
            taken["tool"].append(result.usage.tool_ms)
    report(name, taken)


async def scripts(cell: Toolcell, label: str, names: list[str]) -> None:
    codes = {
        **jobs.OURS,
        "load only": jobs.OURS["one call"].partition("\n")[0] + "\nlen(orders)",
        "50 pages, lazily": jobs.OURS["50 pages"].replace(f"list({jobs.PAGINATE})", jobs.PAGINATE),
    }
    orders = jobs.open_orders()
    for name in names:
        run = partial(cell.execute, codes[name].replace("ID", repr(orders[0]["id"])))
        answer = {"small": "open", "load only": len(orders)}.get(name) or jobs.overdue(orders)
        await timed(f"{name}{label}", run, answer, 100 if name == "small" else 7)


async def main() -> None:
    instances()
    for engine in ("wasm", "monty"):
        async with processes.embedded(f'engine = "{engine}"') as cell:
            trivial = partial(cell.execute, "print(1)")
            await timed(f"Trivial, {engine}, after 10 ms idle", trivial, "1\n", 200, 0.01)
            await timed(f"Trivial, {engine}, back to back", trivial, "1\n", 1000)
    with processes.served("") as (url, _):
        async with Client(f"{url}/mcp") as client:
            await timed(
                "An MCP call that runs nothing",
                partial(client.call_tool, "execute_python"),
                None,
                100,
            )
    typed = [sys.executable, "-m", "bench.speed.typed_orders"]
    rows = ["one call", "50 pages", "50 pages, lazily"]
    with processes.listening([*processes.ORDERS, "--transport", "http"]) as (url, _):
        async with processes.embedded(processes.reading("orders", url)) as cell:
            await scripts(cell, "", ["small", "load only", *rows])
    with processes.listening(typed) as (url, _):
        async with processes.embedded(processes.reading("orders", url)) as cell:
            await scripts(cell, ", structured", rows)


asyncio.run(main())
