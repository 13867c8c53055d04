"""Ten times the rows, tools or calls. Each is measured in a new process: this module's main."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

from bench.speed import jobs, processes
from bench.speed.measure import Row, check
from toolcell import Toolcell
from toolcell.limits import MIB

_SIZES = {"rows": 500_000, "tools": 3000, "calls": 10_000}
_RAISED = '[limits]\nmemory = "2GiB"\ntool_result = "256MiB"\ntool_calls = 10000\ntimeout = 600\n'


def _resident(field: str) -> int:
    """Summed over the service and its workers."""
    statuses = (Path(f"/proc/{one.pid}/status").read_text() for one in processes.with_workers())
    lines = (line for status in statuses for line in status.splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _start_measuring() -> tuple[int, float]:
    for process in processes.with_workers():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    return _resident("VmRSS"), time.perf_counter()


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

    async with processes.embedded() as warm:
        await warm.execute("1")
        before, began = _start_measuring()
        async with processes.embedded(_RAISED + processes.reading("orders", url)) as cell:
            if kind != "tools":  # Listing tools is part of starting; the others come after.
                before, began = _start_measuring()
            answer = await _work(cell, kind, size)
            print(json.dumps([answer, time.perf_counter() - began, _resident("VmHWM") - before]))


def _server(kind: str, size: int) -> list[str]:
    if kind == "tools":
        return [sys.executable, "-m", "bench.speed.many_tools", "--tools", str(size)]
    return [*processes.ORDERS, "--transport", "http", "--rows", str(size if kind == "rows" else 10)]


async def tenfold(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    for kind, large in _SIZES.items():
        sizes = large // 10, large
        taken: dict[int, list[list[float]]] = {size: [] for size in sizes}
        answers = {n: jobs.overdue(jobs.open_orders(n)) if kind == "rows" else n for n in sizes}
        with (
            processes.listening(_server(kind, sizes[0])) as small_server,
            processes.listening(_server(kind, sizes[1])) as large_server,
        ):
            for _ in range(min(rounds, 3) if kind == "calls" else rounds):  # Calls take long.
                for size, (url, _) in zip(sizes, (small_server, large_server), strict=True):
                    printed = await processes.output_of(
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
            yield Row(f"{large:,} {kind}: {what}", f"{many:,.2f} {unit}", against, many / few)


if __name__ == "__main__":
    asyncio.run(_measure(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
