"""The Wasm engine: each run gets a thread, and a fresh instance that was made ahead of need."""

import asyncio
import contextlib
import os
import resource
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from wasmtime.component import Component

from toolcell.engines.base import EngineUnavailable, Failure, Host, Job, Location, Outcome
from toolcell.engines.priority import CAN_DEMOTE, LONG_RUN, demote
from toolcell.engines.wasm.boundary import Instance, new_linker
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.guest import Guest
from toolcell.engines.wasm.settings import THREAD_STACK, new_engine
from toolcell.record import Sandbox

_VERSION = "CPython 3.14.0"
_MAINTENANCE_INTERVAL = 0.05
_TICK = 0.01
_MIN_SPARE, _MAX_SPARE = 2, 8
_FAILED = Outcome(failure=Failure(kind="internal", message="The sandbox failed."))
_stack_size_lock = threading.Lock()


class _ScriptThread(threading.Thread):
    guest: Guest | None = None
    cpu_at_start = 0.0
    clock = 0
    demoted = False

    def __init__(self, work: Callable[["_ScriptThread"], None]) -> None:
        super().__init__(target=work, args=(self,), name="toolcell-wasm", daemon=True)
        self.inbox: SimpleQueue[Guest | None] = SimpleQueue()

    def computes_long(self) -> bool:
        if (guest := self.guest) is None or guest.waiting:
            return False
        return time.clock_gettime(self.clock) - self.cpu_at_start > LONG_RUN


def _this_thread() -> Location:
    if sys.platform != "linux":
        return Location()
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    return Location(thread=threading.get_native_id(), faults=faults)


class _ThreadPool:
    """Grows by a thread for each run in progress, so that no run waits for another."""

    def __init__(self, new_instance: Callable[[], Instance]) -> None:
        self._new_instance = new_instance
        self._ready: list[_ScriptThread] = []
        self._queued: deque[Guest] = deque()
        self._lock = threading.Lock()
        self._threads: set[_ScriptThread] = set()
        self._spare = 0
        self._closed = False
        self.replenish()

    def submit(self, guest: Guest) -> None:
        """Raises EngineUnavailable."""
        with self._lock:
            if self._closed or not (self._spare or self._spawn()):
                raise EngineUnavailable("no thread could be started for the script")
            self._spare -= 1
            if self._ready:  # The newest instance is still in the processor's caches.
                self._ready.pop().inbox.put(guest)
            else:
                self._queued.append(guest)

    def _next_guest(self, thread: _ScriptThread) -> Guest | None:
        with self._lock:
            if self._queued or self._closed:
                return self._queued.popleft() if self._queued else None
            self._ready.append(thread)
        return thread.inbox.get()

    def _spawn(self) -> bool:
        thread = _ScriptThread(self._work)
        with _stack_size_lock:
            usual = threading.stack_size(THREAD_STACK)
            try:
                thread.start()
            except RuntimeError:
                return False
            finally:
                threading.stack_size(usual)
        self._threads.add(thread)
        self._spare += 1
        return True

    def replenish(self) -> None:
        """Replace the spare threads that have ended or are held by long runs."""
        with self._lock:
            while self._spare < _MIN_SPARE and not self._closed and self._spawn():
                pass

    def _work(self, thread: _ScriptThread) -> None:
        if sys.platform == "linux":
            thread.clock = time.pthread_getcpuclockid(threading.get_ident())
        while self._run_one(thread):
            pass
        with self._lock:
            self._threads.discard(thread)

    def _run_one(self, thread: _ScriptThread) -> bool:
        """Says whether the thread stays for another run."""
        instance, location = None, _this_thread()
        try:
            instance = self._new_instance()
        except Exception:
            traceback.print_exc()
        try:
            if (guest := self._next_guest(thread)) is None:
                return False
            thread.cpu_at_start, thread.guest, outcome = time.thread_time(), guest, _FAILED
            try:
                if instance is not None:
                    outcome = guest.execute(instance, location)
            except Exception:
                traceback.print_exc()
            thread.guest = None
            # A thread keeps the stack that a deep run touched, and cannot regain its priority.
            retires = thread.demoted or time.thread_time() - thread.cpu_at_start > LONG_RUN
            if retires and instance is not None:
                # If this memory outlived its run, other runs would be stopped to free it.
                instance.close()
                instance = None
            with self._lock:
                stays = not (retires or self._closed or self._spare >= _MAX_SPARE)
                self._spare += stays
            guest.finish(outcome)
            return stays
        finally:
            if instance is not None:
                instance.close()

    def demote_long_runs(self) -> None:
        """Once long computations fill the cores, lower their priority, so short runs go first."""
        if not CAN_DEMOTE:
            return
        with self._lock:
            long = [thread for thread in self._threads if thread.computes_long()]
            if len(long) < len(os.sched_getaffinity(0)):
                return
            for thread in long:
                if thread.native_id and not thread.demoted:
                    thread.demoted = True
                    demote(thread.native_id)

    def close(self) -> None:
        """Blocks until every thread has ended, so stop the runs first."""
        with self._lock:
            self._closed = True
            threads = list(self._threads)
            while self._ready:
                self._ready.pop().inbox.put(None)
        for thread in threads:
            thread.join()


class WasmEngine:
    """Implements `Engine`."""

    def __init__(self) -> None:
        self._engine = new_engine()
        self._runtime: tuple[Component, str] | None = None
        self._starting = asyncio.Lock()
        self._threads: _ThreadPool | None = None
        self._guests: set[Guest] = set()
        self._maintenance: asyncio.TimerHandle | None = None

    def load(self, *, build: bool = True) -> tuple[Component, str]:
        """The runtime and its build's digest. Raises EngineUnavailable."""
        self._runtime = self._runtime or load_runtime(self._engine, build=build)
        return self._runtime

    async def start(self) -> Sandbox:
        async with self._starting:
            component, build = self._runtime or await asyncio.to_thread(self.load)
            if self._threads is None:
                linker = new_linker(self._engine, component)
                self._threads = _ThreadPool(lambda: Instance(linker, component))
        return Sandbox("wasm", _VERSION, build)

    async def run(self, job: Job, host: Host) -> Outcome:
        if self._threads is None:
            raise EngineUnavailable("the Wasm engine has not been started")
        guest = Guest(job, host)
        self._threads.submit(guest)
        self._guests.add(guest)
        self._maintain_soon()
        try:
            return await guest.serve()
        except BaseException:
            await self._stop(guest)
            raise
        finally:
            self._guests.discard(guest)

    async def _stop(self, guest: Guest) -> None:
        guest.stop()
        ended = False
        while not ended:
            # A tick makes every running guest take the GIL, so there is none until one must stop.
            # It is repeated because a guest that was handling the one before can miss it.
            self._engine.increment_epoch()
            with contextlib.suppress(asyncio.CancelledError):
                ended = await guest.ended(within=_TICK)

    def _maintain_soon(self) -> None:
        if self._maintenance is None and self._guests:
            loop = asyncio.get_running_loop()
            self._maintenance = loop.call_later(_MAINTENANCE_INTERVAL, self._maintain)

    def _maintain(self) -> None:
        self._maintenance = None
        if self._threads is not None:
            self._threads.demote_long_runs()
            self._threads.replenish()
            self._maintain_soon()

    def pids(self) -> tuple[int, ...]:
        return ()

    async def close(self) -> None:
        threads, self._threads = self._threads, None
        if self._maintenance is not None:
            self._maintenance.cancel()
            self._maintenance = None
        for guest in self._guests:
            guest.stop()
        self._engine.increment_epoch()
        if threads is not None:
            await asyncio.to_thread(threads.close)
