"""The table and the plot."""

import os
import platform
from pathlib import Path

from bench.speed.measure import Row

HEADER = "| Work | Toolcell | Against | Ratio | Target | Met |\n|---|---|---|---|---|---|"


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores of {next(models, platform.machine())}, Python {platform.python_version()}"
    )


def line(row: Row) -> str:
    target = met = ""
    if row.headroom is not None:
        target = f"≤ {row.most:g}" if row.most is not None else f"≥ {row.least:g}"
        met = "yes" if row.headroom >= 1 else "**no**"
    return f"| {row.work} | {row.ours} | {row.against} | {row.ratio:.3g} | {target} | {met} |"


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    aimed = [row for row in reversed(rows) if row.headroom is not None]
    room = [row.headroom or 0 for row in aimed]
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(aimed)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if value >= 1 else "#b3452c" for value in room]
    bars = axes.barh(range(len(aimed)), [value - 1 for value in room], left=1, color=colours)
    axes.bar_label(bars, [f"ratio {row.ratio:.3g}" for row in aimed], padding=3, fontsize=8)
    labels = [f"{row.work} ({row.against.partition(':')[0]})".replace("`", "") for row in aimed]
    axes.set_yticks(range(len(aimed)), labels, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.2, y=0.02)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Better than the target by this factor")
    figure.savefig(path, dpi=110)
