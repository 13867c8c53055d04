"""Monty counts no steps, so its fuel is its process's CPU time."""

import sys
import time

FUEL_PER_SECOND = 5_000_000_000

HAS_CPU_CLOCK = sys.platform == "linux"


def cpu_seconds(pid: int | None) -> float | None:
    """All the CPU time that a process has used, or None where that cannot be read."""
    if pid is None or not HAS_CPU_CLOCK:
        return None
    try:
        # What clock_getcpuclockid(3) gives, which Python does not expose.
        return time.clock_gettime((~pid << 3) | 2)
    except OSError:
        return None
