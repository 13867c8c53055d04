"""Ten times the rows, tools or calls. Each is measured in a new process: this module's main."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from bench.speed import jobs, stage
from bench.speed.measure import Row, check
from toolcell import Toolcell
from toolcell.limits import MIB

_SIZES = {"rows": 500_000, "tools": 3000, "calls": 10_000}
_RAISED = '[limits]\nmemory = "2GiB"\ntool_result = "256MiB"\ntool_calls = 10000\ntimeout = 600\n'


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


async def _work(cell: Toolcell, kind: str, size: int) -> object:
    code = jobs.OURS["one call"]
    if kind == "calls":
        id = jobs.open_orders(10)[0]["id"]
        code = f"sum(len([get_order({id!r})]) for _ in range({size}))"
    elif kind == "tools":
        (await cell.catalog()).instructions()
        code = f"len(search_tools('invoice')) and {len((await cell.catalog()).tools)}"
    result = await cell.execute(code)
    return result.result or str(result.error)


async def _measure(kind: str, size: int, url: str) -> None:
    import toolcell.upstream.handshake  # noqa: F401 (so that importing is not measured)

    async with stage.embedded() as warm:
        await warm.execute("1")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, began = _resident("VmRSS"), time.perf_counter()
        async with stage.embedded(_RAISED + stage.reading("orders", url)) as cell:
            if kind != "tools":  # Listing tools is part of starting; the others come after.
                Path("/proc/self/clear_refs").write_text("5")
                before, began = _resident("VmRSS"), time.perf_counter()
            answer = await _work(cell, kind, size)
            print(json.dumps([answer, time.perf_counter() - began, _resident("VmHWM") - before]))


def _server(kind: str, size: int) -> list[str]:
    if kind == "tools":
        return [sys.executable, "-m", "bench.speed.many_tools", "--tools", str(size)]
    return [*stage.ORDERS, "--transport", "http", "--rows", str(size if kind == "rows" else 10)]


async def tenfold(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    for kind, large in _SIZES.items():
        sizes = large // 10, large
        taken: dict[int, list[list[float]]] = {size: [] for size in sizes}
        answers = {n: jobs.overdue(jobs.open_orders(n)) if kind == "rows" else n for n in sizes}
        with (
            stage.listening(_server(kind, sizes[0])) as small_server,
            stage.listening(_server(kind, sizes[1])) as large_server,
        ):
            for _ in range(min(rounds, 3) if kind == "calls" else rounds):  # Calls take long.
                for size, (url, _) in zip(sizes, (small_server, large_server), strict=True):
                    printed = await stage.output_of(
                        sys.executable, "-m", __name__, kind, str(size), url
                    )
                    answer, *figures = json.loads(printed)
                    check(answer, answers[size])
                    taken[size].append(figures)
        for column, (what, unit, scale) in enumerate(
            [("time", "s", 1), ("added memory", "MiB", MIB)]
        ):
            few, many = (statistics.median(row[column] for row in taken[n]) / scale for n in sizes)
            against = f"a tenth the size: {few:,.2f} {unit}"
            yield Row(f"{large:,} {kind}: {what}", f"{many:,.2f} {unit}", against, many / few, 12)


if __name__ == "__main__":
    asyncio.run(_measure(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
