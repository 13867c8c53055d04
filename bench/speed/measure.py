"""Takes timings in turns, so that a change in the machine falls on every contender alike."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Struct

Sampler = Callable[[int], Awaitable[list[float]]]
"""Does its work that many times, and gives the seconds that each took."""


class Timing(Struct, frozen=True):
    """Seconds."""

    median: float
    p99: float
    mean: float
    count: int

    @classmethod
    def of(cls, samples: list[float]) -> "Timing":
        ordered = sorted(samples)
        p99 = ordered[min(len(ordered) - 1, int(len(ordered) * 0.99))]
        return cls(statistics.median(ordered), p99, statistics.fmean(ordered), len(ordered))

    def __str__(self) -> str:
        return f"{self.median * 1000:,.2f} ms (p99 {self.p99 * 1000:,.2f})"


class Row(Struct, frozen=True):
    """One line of the table."""

    work: str
    ours: str
    against: str
    ratio: float


def versus(work: str, ours: Timing, name: str, theirs: Timing) -> Row:
    return Row(work, str(ours), f"{name}: {theirs}", ours.median / theirs.median)


def check(answer: object, expected: object) -> None:
    if answer != expected:
        raise SystemExit(f"Wrong answer: {str(answer)[:500]}, where {expected} was expected")


def sampler(work: Callable[[], Awaitable[Any]], expected: object, gap: float = 0) -> Sampler:
    """`gap` is the idle time before each, in seconds."""

    async def sample(count: int) -> list[float]:
        samples = []
        for _ in range(count):
            if gap:
                await asyncio.sleep(gap)
            began = time.perf_counter()
            answer = await work()
            samples.append(time.perf_counter() - began)
            check(answer, expected)
        return samples

    return sample


async def interleave(samplers: Mapping[str, Sampler], rounds: int, each: int) -> dict[str, Timing]:
    """One round to warm up, then `rounds` that count."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for round in range(rounds + 1):
        for name, sample in samplers.items():
            taken = await sample(each)
            samples[name] += taken if round else []
            await asyncio.sleep(0.15)  # Lets one's background work end before the next's turn.
    return {name: Timing.of(taken) for name, taken in samples.items()}
