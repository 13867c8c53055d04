"""The trials as a table. Both arms are always compared on the same tasks."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct

from bench.tau2.estimates import Estimate, mean, pass_hat, rate
from bench.tau2.simulation import Plan, unfinished
from bench.tau2.trials import Results, Setup, Trial

COSTS = {
    "input_tokens": ("Input tokens", ",.0f"),
    "output_tokens": ("Output tokens", ",.0f"),
    "turns": ("Model turns", ".1f"),
    "tool_calls": ("Tool calls", ".1f"),
    "seconds": ("Agent seconds", ".2f"),
}
BY_DATABASE = "database match"

ByArm = dict[str, list[list[Trial]]]


class Measure(Struct, frozen=True):
    """`difference` is bridge less direct, task by task."""

    title: str
    style: str
    arms: dict[str, Estimate]
    difference: Estimate | None


class Report(Struct, frozen=True, kw_only=True):
    """`passes` holds pass^1, pass^2 and so on, for each way of scoring."""

    setup: Setup
    tasks: int
    trials: int
    passes: dict[str, list[Measure]]
    costs: list[Measure]
    notes: list[str]


def _measure(
    title: str,
    style: str,
    groups: ByArm,
    score: Callable[[list[Trial]], float],
    estimate: Callable[[Sequence[float]], Estimate],
) -> Measure:
    values = {arm: [score(trials) for trials in tasks] for arm, tasks in groups.items()}
    difference = None
    if len(values) == 2:
        difference = mean([b - d for b, d in zip(values["bridge"], values["direct"], strict=True)])
    return Measure(title, style, {arm: estimate(v) for arm, v in values.items()}, difference)


def _passes(basis: str, groups: ByArm, n: int, won: Callable[[Trial], bool]) -> list[Measure]:
    def at(k: int) -> Measure:
        title = f"pass^{k}, {basis}"
        return _measure(title, ".1%", groups, lambda ts: pass_hat(sum(map(won, ts)), n, k), rate)

    return [at(k) for k in range(1, n + 1)]


def _cost(field: str, groups: ByArm) -> Measure:
    return _measure(
        *COSTS[field], groups, lambda ts: fmean(getattr(t.cost, field) for t in ts), mean
    )


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def _arm_note(arm: str, trials: list[Trial]) -> str:
    note = f"{arm}: endings: {_tally(Counter(trial.ending for trial in trials))}."
    note += f" Trials that left a required string unsaid: {sum(bool(t.not_said) for t in trials)}."
    warnings = Counter(kind for trial in trials for kind in sorted(trial.cost.warnings))
    return note + (f" Trials with warnings: {_tally(warnings)}." if warnings else "")


def summarise(plan: Plan, results: Results) -> Report | None:
    """None if no task has all its trials."""
    lacking = dict.fromkeys(task.id for _, task, _ in unfinished(plan, results))
    tasks = [task for task in plan.tasks if task.id not in lacking]
    if not tasks:
        return None
    numbers = range(1, plan.trials + 1)
    groups = {
        arm: [[results.trials[arm, task.id, n] for n in numbers] for task in tasks]
        for arm in plan.arms
    }
    passes = {BY_DATABASE: _passes(BY_DATABASE, groups, plan.trials, lambda trial: trial.matched)}
    everything = {arm: [t for trials in group for t in trials] for arm, group in groups.items()}
    notes = [_arm_note(arm, trials) for arm, trials in everything.items()]
    if judge := plan.judge:
        basis = f"with judge {judge.name}"
        passes[basis] = _passes(basis, groups, plan.trials, lambda trial: trial.passed(judge.name))
    if judged := [task.id for task in tasks if task.assertions]:
        state = "" if judge else " None was given, so database match is an upper bound for them."
        notes.append(f"Tasks that also need a judge ({len(judged)}): {', '.join(judged)}.{state}")
    if lacking:
        notes.append(f"Left out, with unfinished trials ({len(lacking)}): {', '.join(lacking)}.")
    uncounted = any("usage_incomplete" in t.cost.warnings for ts in everything.values() for t in ts)
    if uncounted:
        notes.append("Tokens are left out: the model server did not count every call.")
    fields = [field for field in COSTS if not (uncounted and field.endswith("tokens"))]
    return Report(
        setup=results.setup,
        tasks=len(tasks),
        trials=plan.trials,
        passes=passes,
        costs=[_cost(field, groups) for field in fields],
        notes=notes,
    )


def _cell(estimate: Estimate, style: str) -> str:
    span = " to ".join(format(end, style) for end in estimate.interval or ())
    return format(estimate.value, style) + (f" ({span})" if span else "")


def heading(report: Report) -> str:
    setup = report.setup
    return (
        f"τ²-bench retail. Agent: {setup.model}. Customer: {setup.customer}. "
        f"Tasks: {report.tasks}. Trials of each: {report.trials}."
    )


def table(report: Report) -> str:
    measures = [*(m for measures in report.passes.values() for m in measures), *report.costs]
    first = measures[0]
    rows = [["Measure", *first.arms, *(["bridge less direct"] if first.difference else [])]]
    rows.append(["---"] * len(rows[0]))
    for measure in measures:
        cells = [_cell(estimate, measure.style) for estimate in measure.arms.values()]
        if measure.difference:
            cells.append(_cell(measure.difference, f"+{measure.style}"))
        rows.append([measure.title, *cells])
    lines = [heading(report), "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += ["Costs are means for one conversation. Brackets hold 95% intervals over tasks.", ""]
    return "\n".join(lines + [f"- {note}" for note in report.notes]) + "\n"
