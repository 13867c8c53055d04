"""Means over tasks, with 95% intervals. The task is the unit: its trials are not independent."""

import math
import random
from collections.abc import Sequence
from statistics import fmean, quantiles

from msgspec import Struct

_Z = 1.959964
_RESAMPLES = 2000


class Estimate(Struct, frozen=True):
    """`interval` is None where the data cannot give one."""

    value: float
    interval: tuple[float, float] | None


def pass_hat(successes: int, trials: int, k: int) -> float:
    """The chance that k of a task's trials, drawn without replacement, all succeeded."""
    return math.comb(successes, k) / math.comb(trials, k)


def rate(scores: Sequence[float]) -> Estimate:
    """Wilson's interval. It errs wide for scores between 0 and 1, and never has no width."""
    p, n = fmean(scores), len(scores)
    centre = (n * p + _Z**2 / 2) / (n + _Z**2)
    half = _Z * math.sqrt(n * p * (1 - p) + _Z**2 / 4) / (n + _Z**2)
    return Estimate(p, (max(0, min(p, centre - half)), min(1, max(p, centre + half))))


def mean(values: Sequence[float]) -> Estimate:
    """A percentile bootstrap, the same on every call."""
    if len(set(values)) < 2:
        return Estimate(values[0], None)
    draw = random.Random(0)
    means = [fmean(draw.choices(values, k=len(values))) for _ in range(_RESAMPLES)]
    low, *_, high = quantiles(means, n=40)
    return Estimate(fmean(values), (low, high))
