"""The table and the plot."""

import os
import platform
from pathlib import Path

from bench.speed.measure import Row

HEADER = "| Work | Toolcell | Against | Ratio |\n|---|---|---|---|"


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores of {next(models, platform.machine())}, Python {platform.python_version()}"
    )


def line(row: Row) -> str:
    return f"| {row.work} | {row.ours} | {row.against} | {row.ratio:.3g} |"


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = rows[::-1]
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [row.ratio - 1 for row in rows], left=1)
    axes.bar_label(bars, [f"{row.ratio:.3g}" for row in rows], padding=3, fontsize=8)
    labels = [f"{row.work} ({row.against.partition(':')[0]})".replace("`", "") for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.2, y=0.02)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Ratio")
    figure.savefig(path, dpi=110)
