"""The report as one picture."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.tau2.estimates import Estimate
from bench.tau2.report import Measure, Report, heading

_COLOURS = {"direct": "#E69F00", "bridge": "#0072B2"}
_MARKERS = {"direct": "s", "bridge": "o"}


def _whiskers(estimates: list[Estimate]) -> list[list[float]]:
    spans = [(e.value, *(e.interval or (e.value, e.value))) for e in estimates]
    return [[max(0, v - low) for v, low, _ in spans], [max(0, high - v) for v, _, high in spans]]


def _passes(axes: Axes, basis: str, measures: list[Measure]) -> None:
    ks = range(1, len(measures) + 1)
    arms = list(measures[0].arms)
    for place, arm in enumerate(arms):
        estimates = [measure.arms[arm] for measure in measures]
        axes.errorbar(
            [k + 0.12 * (place - (len(arms) - 1) / 2) for k in ks],
            [estimate.value for estimate in estimates],
            _whiskers(estimates),
            label=arm,
            color=_COLOURS[arm],
            marker=_MARKERS[arm],
            capsize=3,
        )
    axes.set(xlabel="k", xticks=ks, xlim=(0.5, len(ks) + 0.5), ylim=(-0.03, 1.03))
    axes.set_title(f"pass^k, {basis}", parse_math=False, wrap=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def _cost(axes: Axes, measure: Measure) -> None:
    estimates = list(measure.arms.values())
    axes.bar(
        [f"{arm}\n{estimate.value:{measure.style}}" for arm, estimate in measure.arms.items()],
        [estimate.value for estimate in estimates],
        yerr=_whiskers(estimates),
        color=[_COLOURS[arm] for arm in measure.arms],
        width=0.6,
        capsize=4,
    )
    axes.set_title(measure.title)
    axes.set_ylim(bottom=0)


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    columns = math.lcm(len(report.passes), len(report.costs))
    grid = figure.add_gridspec(2, columns)
    width = columns // len(report.passes)
    for place, (basis, measures) in enumerate(report.passes.items()):
        _passes(figure.add_subplot(grid[0, place * width : (place + 1) * width]), basis, measures)
    width = columns // len(report.costs)
    for place, measure in enumerate(report.costs):
        _cost(figure.add_subplot(grid[1, place * width : (place + 1) * width]), measure)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(heading(report), parse_math=False, wrap=True)
    figure.supxlabel(
        "Costs are means for one conversation. Whiskers are 95% intervals over tasks.", fontsize=10
    )
    figure.savefig(path, dpi=110)
