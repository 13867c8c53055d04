"""The trials as a table and a picture."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from bench.model.trials import Trial
from bench.tau2.estimates import rate

_COLOURS = {"direct": "#E69F00", "toolcell": "#0072B2"}

# A measure's value for the picture, and its text.
Cell = tuple[float, str]


def _share(trials: Sequence[Trial], count: int) -> Cell:
    return 100 * count / len(trials), f"{count} of {len(trials)} ({count / len(trials):.0%})"


def _measures(trials: Sequence[Trial]) -> dict[str, Cell]:
    right = sum(trial.right for trial in trials)
    turns = fmean(trial.turns for trial in trials)
    tokens = sum(trial.input_tokens + trial.output_tokens for trial in trials)
    seconds = sum(trial.seconds for trial in trials)

    def per_answer(total: float) -> Cell:
        return (total / right, f"{total / right:,.0f}") if right else (0, "none right")

    return {
        "Right": _share(trials, right),
        "Right at the first try": _share(trials, sum(trial.first_try for trial in trials)),
        "Turns for a question": (turns, f"{turns:.1f}"),
        "Tokens for a right answer": per_answer(tokens),
        "Seconds for a right answer": per_answer(seconds),
    }


def _by_arm(trials: Sequence[Trial]) -> dict[str, list[Trial]]:
    arms = dict.fromkeys(trial.arm for trial in trials)
    return {arm: [trial for trial in trials if trial.arm == arm] for arm in arms}


def table(trials: Sequence[Trial]) -> str:
    arms = _by_arm(trials)
    rows: dict[str, list[str]] = {}
    for some in arms.values():
        cells = {title: text for title, (_, text) in _measures(some).items()}
        low, high = rate([trial.right for trial in some]).interval
        cells["95% interval of Right"] = f"{low:.0%} to {high:.0%}"
        for server in dict.fromkeys(trial.server for trial in trials):
            marks = [trial.right for trial in some if trial.server == server]
            cells[f"Right on {server}"] = f"{sum(marks)} of {len(marks)}"
        for title, text in cells.items():
            rows.setdefault(title, []).append(text)
    lines = [["", *arms], ["---"] * (len(arms) + 1), *([k, *v] for k, v in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(trials: Sequence[Trial], heading: str, path: Path) -> None:
    arms = {arm: _measures(some) for arm, some in _by_arm(trials).items()}
    titles = list(next(iter(arms.values())))
    figure = Figure(figsize=(13, 3.4), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(titles)), titles, strict=True):
        values, texts = zip(*(measures[title] for measures in arms.values()), strict=True)
        bars = axes.bar(list(arms), values, color=[_COLOURS[arm] for arm in arms], width=0.6)
        axes.bar_label(bars, texts, padding=2, fontsize=9)
        axes.set(title=title, yticks=[])
        axes.set_ylim(0, 100 if title.startswith("Right") else 1.15 * max(values) or 1)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(heading, parse_math=False)
    figure.savefig(path, dpi=100)
