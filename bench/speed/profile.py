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
from wasmtime import Store

from bench.speed import jobs, stage
from toolcell import Result, Toolcell
from toolcell.engines.wasm.boundary import Instance, new_linker
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.settings import new_engine


def instances() -> None:
    engine = new_engine()
    component, _ = load_runtime(engine)
    linker = new_linker(engine, component)

    def instantiate() -> Store:
        store = Store(engine)
        store.set_fuel(10**9)
        store.set_epoch_deadline(1)
        linker.instantiate(store, component)
        return store

    for name, make in (
        ("Instantiate", instantiate),
        ("With warming", partial(Instance, linker, component)),
    ):
        times, faults = [], resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(200):
            began = time.perf_counter()
            make().close()
            times.append(time.perf_counter() - began)
        faults = (resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults) // 200
        print(f"{name}, and destroy: {statistics.median(times) * 1000:.2f}, {faults} page faults")


async def timed(
    name: str, work: Callable[[], Awaitable[object]], count: int, gap: float = 0
) -> None:
    taken = defaultdict(list)
    for _ in range(count):
        await asyncio.sleep(gap)
        began = time.perf_counter()
        result = await work()
        taken["all"].append(total := (time.perf_counter() - began) * 1000)
        if isinstance(result, Result):
            assert result.status == "ok", result.error
            taken["sandbox"].append(result.usage.sandbox_ms)
            taken["tool"].append(result.usage.tool_ms)
            taken["service"].append(total - result.usage.sandbox_ms - result.usage.tool_ms)
    print(
        f"{name}:", ", ".join(f"{part} {statistics.median(ms):.2f}" for part, ms in taken.items())
    )


async def scripts(cell: Toolcell, label: str, names: list[str]) -> None:
    codes = {**jobs.OURS, "load only": jobs.OURS["one call"].partition("\n")[0]}
    for name in names:
        code = codes[name].replace("ID", repr(jobs.open_orders(10)[0]["id"]))
        await timed(f"{name}{label}", partial(cell.execute, code), 100 if name == "small" else 5)


async def main() -> None:
    instances()
    async with stage.embedded() as cell:
        await timed("Trivial, Wasm, ready", partial(cell.execute, "print(1)"), 200, 0.01)
    async with stage.embedded('engine = "monty"') as cell:
        await timed("Trivial, Monty", partial(cell.execute, "print(1)"), 1000)
    with stage.served("") as (url, _):
        async with Client(f"{url}/mcp") as client:
            await timed(
                "An MCP call that runs nothing", partial(client.call_tool, "execute_python"), 100
            )
    typed = [sys.executable, "-m", "bench.speed.typed_orders"]
    with stage.listening([*stage.ORDERS, "--transport", "http"]) as (url, _):
        async with stage.embedded(stage.reading("orders", url)) as cell:
            await scripts(cell, "", ["small", "load only", "one call", "50 pages"])
    with stage.listening(typed) as (url, _):
        async with stage.embedded(stage.reading("orders", url)) as cell:
            await scripts(cell, ", structured", ["one call", "50 pages"])


asyncio.run(main())
