"""Bounds how many runs are in progress, and the memory that they really use."""

import asyncio
import contextlib
import gc
import os
import time
from collections import Counter
from collections.abc import Callable, Collection

from toolcell.contract import Error, Refused
from toolcell.limits import GIB
from toolcell.service.attempt import SHUT_DOWN, Attempt
from toolcell.service.memory import default_max_memory, private_bytes, trim_heap
from toolcell.service.settings import Settings

_LOOK_EVERY = 0.05
_LOOK_AT_MOST_EVERY = 0.005
_COLLECT_AT_MOST_EVERY = 1.0
# Bytes a second, if a script on every core did nothing but fill memory.
_FASTEST_GROWTH = 2 * GIB * (os.cpu_count() or 1)
_SHED = Error(
    "limit",
    "The service is short of memory, and stopped this run because it held the most.",
    limit="memory",
    hint="Try again shortly, or hold less data at once.",
)


class Admission:
    """A run is refused at once when there is no room: a queue would only hide the overload."""

    def __init__(self, settings: Settings, pids: Callable[[], Collection[int]]) -> None:
        self.attempts: set[Attempt] = set()
        self.draining = False
        self.short_of_memory = False
        self._most = settings.max_runs
        self._most_per_tenant = settings.max_runs_per_tenant
        self._most_memory = settings.max_memory or default_max_memory()
        self._pids = pids
        self._taken = 0
        self._collected_at = float("-inf")
        self._by_tenant: Counter[str | None] = Counter()
        self._idle = asyncio.Event()
        self._idle.set()
        self._watcher: asyncio.Task[None] | None = None

    @property
    def running(self) -> int:
        return self._taken

    def enter(self, tenant: str | None) -> None:
        """Take a slot, to be given back with `leave`. Raises Refused."""
        if self.draining:
            raise Refused(503, "the service is shutting down", retry_after=1)
        if self.short_of_memory:
            raise Refused(503, "the service is short of memory", retry_after=1)
        if self._taken >= self._most:
            raise Refused(503, f"the service has {self._most} runs in progress", retry_after=1)
        share = self._most_per_tenant or (self._most if tenant is None else (self._most + 1) // 2)
        if self._by_tenant[tenant] >= share:
            raise Refused(429, f"this tenant has {share} runs in progress", retry_after=1)
        self._taken += 1
        self._by_tenant[tenant] += 1
        self._idle.clear()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch_memory())

    def leave(self, tenant: str | None) -> None:
        self._taken -= 1
        self._by_tenant[tenant] -= 1
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
        if not self._taken:
            self._idle.set()

    def memory_in_use(self) -> int:
        return sum(map(private_bytes, [None, *self._pids()]))

    async def _watch_memory(self) -> None:
        pause = _LOOK_EVERY
        while self._taken or self.short_of_memory:
            await asyncio.sleep(pause)
            began = time.thread_time()
            excess = self.memory_in_use() - self._most_memory
            if excess > 0:
                self._reclaim()
                excess = self.memory_in_use() - self._most_memory
            self.short_of_memory = excess > 0
            if excess > 0:
                self._shed(excess)
            # Sooner as the room runs out, but a look at many workers must not take over the loop.
            pause = min(-excess / _FASTEST_GROWTH, _LOOK_EVERY) if self._taken else _LOOK_EVERY
            cost = min(4 * (time.thread_time() - began), _LOOK_EVERY)
            pause = max(pause, cost, _LOOK_AT_MOST_EVERY)

    def _reclaim(self) -> None:
        """No run should be shed for garbage, and with none admitted, nothing else collects it."""
        if time.monotonic() - self._collected_at > _COLLECT_AT_MOST_EVERY:
            gc.collect()
            self._collected_at = time.monotonic()
        trim_heap()

    def _shed(self, excess: int) -> None:
        # Those already stopping are counted too, since their memory is about to come back.
        held = [(attempt.footprint(), attempt) for attempt in self.attempts]
        for size, attempt in sorted(held, key=lambda pair: -pair[0]):
            attempt.stop(_SHED)
            if (excess := excess - size) <= 0:
                return

    async def drain(self, timeout: float) -> None:
        """Admit nothing more, give the runs that long to end, and then stop them."""
        self.draining = True
        while self._taken:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout)
            for attempt in list(self.attempts):
                attempt.stop(SHUT_DOWN)
                attempt.hurry()
            timeout = _LOOK_EVERY
        if self._watcher is not None:
            self._watcher.cancel()
