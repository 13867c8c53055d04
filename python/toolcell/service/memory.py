"""Keeps the service and its workers within their memory, by stopping the runs that hold most."""

import contextlib
import ctypes
import gc
import os
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

from toolcell.contract import Error
from toolcell.limits import GIB
from toolcell.runs.run import Run

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MIN_INTERVAL, MAX_INTERVAL = 0.005, 0.05
_COLLECT_INTERVAL = 1.0
# Bytes a second, if a script on every core did nothing but fill memory.
_FASTEST_GROWTH = 2 * GIB * (os.cpu_count() or 1)
_SHED = Error(
    "limit",
    "The service is short of memory, and stopped this run because it held the most.",
    limit="memory",
    hint="Try again shortly, or hold less data at once.",
)

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def default_max_memory() -> int:
    most = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            most = min(most, int(Path(path).read_text()))
    return most * 3 // 4


def _private_bytes(pid: int | None) -> int:
    """Every instance maps the same snapshot, which a plain RSS would count each time."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


class MemoryGuard:
    """`pids` gives the workers' processes, and `sizes` what each run with a script holds."""

    def __init__(
        self,
        limit: int | None,
        pids: Callable[[], Collection[int]],
        sizes: Callable[[], dict[Run, int]],
    ) -> None:
        self.is_short = False
        self._limit = limit or default_max_memory()
        self._pids, self._sizes = pids, sizes
        self._collected_at = float("-inf")

    def in_use(self) -> int:
        return sum(map(_private_bytes, [None, *self._pids()]))

    def check(self) -> float:
        """Stop runs if memory is short, and give the seconds until the next check."""
        began = time.thread_time()
        if (excess := self.in_use() - self._limit) > 0:
            self._reclaim()
            excess = self.in_use() - self._limit
        self.is_short = excess > 0
        if excess > 0:
            self._shed(excess)
        # Sooner as the room runs out, but measuring many processes must not fill the event loop.
        cost = 4 * (time.thread_time() - began)
        return min(max(-excess / _FASTEST_GROWTH, cost, _MIN_INTERVAL), MAX_INTERVAL)

    def _reclaim(self) -> None:
        """No run should be stopped for garbage, and with none admitted, nothing collects it."""
        if time.monotonic() - self._collected_at > _COLLECT_INTERVAL:
            gc.collect()
            self._collected_at = time.monotonic()
        if _trim is not None:
            # glibc keeps freed memory for as long as anything above it in the heap is in use.
            _trim(ctypes.c_size_t(0))

    def _shed(self, excess: int) -> None:
        # Runs that are already stopping count too, since their memory is about to come back.
        for run, size in sorted(self._sizes().items(), key=lambda pair: -pair[1]):
            run.stop(_SHED)
            if (excess := excess - size) <= 0:
                return
