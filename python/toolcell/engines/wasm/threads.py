"""The threads that scripts run on. An idle one holds a fresh instance, made ahead of need."""

import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

import structlog

from toolcell.engines.base import EngineUnavailable, Failure, Outcome
from toolcell.engines.priority import CAN_DEMOTE, LONG_RUN, demote
from toolcell.engines.wasm.boundary import Instance
from toolcell.engines.wasm.guest import Guest
from toolcell.engines.wasm.settings import THREAD_STACK

_LEAST_SPARE, _MOST_SPARE = 2, 8
_stack_size_lock = threading.Lock()


class _Worker(threading.Thread):
    guest: Guest | None = None
    cpu_at_start = 0.0
    faults_at_start = 0
    clock = 0
    demoted = False

    def __init__(self, work: Callable[["_Worker"], None]) -> None:
        super().__init__(target=work, args=(self,), name="toolcell-wasm", daemon=True)
        self.inbox: SimpleQueue[Guest | None] = SimpleQueue()

    def computes_long(self) -> bool:
        if (guest := self.guest) is None or guest.waiting:
            return False
        return time.clock_gettime(self.clock) - self.cpu_at_start > LONG_RUN

    def resident(self) -> int:
        """Wasmtime does not tell an instance's memory, but its thread has faulted it all in."""
        try:
            stat = Path(f"/proc/self/task/{self.native_id}/stat").read_text()
        except OSError:
            return 0
        return (int(stat.rpartition(")")[2].split()[7]) - self.faults_at_start) * mmap.PAGESIZE

    def count_from_here(self) -> None:
        """The faults of earlier runs would make a small run look like the one to shed."""
        if sys.platform == "linux":
            import resource

            self.faults_at_start = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


class Threads:
    """Grows by a thread for each run in progress, so that no run waits for another."""

    def __init__(self, prepare: Callable[[], Instance]) -> None:
        self._prepare = prepare
        self._ready: list[_Worker] = []
        self._queued: deque[Guest] = deque()
        self._lock = threading.Lock()
        self._workers: set[_Worker] = set()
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

    def _next_guest(self, worker: _Worker) -> Guest | None:
        with self._lock:
            if self._queued or self._closed:
                return self._queued.popleft() if self._queued else None
            self._ready.append(worker)
        return worker.inbox.get()

    def _spawn(self) -> bool:
        worker = _Worker(self._work)
        with _stack_size_lock:
            usual = threading.stack_size(THREAD_STACK)
            try:
                worker.start()
            except RuntimeError:
                return False
            finally:
                threading.stack_size(usual)
        self._workers.add(worker)
        self._spare += 1
        return True

    def replenish(self) -> None:
        """Replace the spare threads that have retired or are held by long runs."""
        with self._lock:
            while self._spare < _LEAST_SPARE and not self._closed and self._spawn():
                pass

    def _work(self, worker: _Worker) -> None:
        if sys.platform == "linux":
            worker.clock = time.pthread_getcpuclockid(threading.get_ident())
        while self._run_one(worker):
            pass
        with self._lock:
            self._workers.discard(worker)

    def _run_one(self, worker: _Worker) -> bool:
        instance = None
        worker.count_from_here()
        try:
            instance = self._prepare()
        except Exception as error:
            structlog.get_logger("toolcell").error("wasm_instance_failed", error=str(error)[-300:])
        try:
            if (guest := self._next_guest(worker)) is None:
                return False
            worker.cpu_at_start, worker.guest = time.thread_time(), guest
            outcome = Outcome(failure=Failure(kind="internal", message="The sandbox failed."))
            try:
                if instance is not None:
                    outcome = guest.execute(instance, worker.resident)
            except Exception:
                structlog.get_logger("toolcell").exception("wasm_run_failed")
            worker.guest = None
            # A thread keeps the stack that a deep run touched, and cannot regain its priority.
            worn = worker.demoted or time.thread_time() - worker.cpu_at_start > LONG_RUN
            if worn and instance is not None:
                # Memory that outlived its run would have others shed in its place.
                instance.close()
                instance = None
            with self._lock:
                stays = not (worn or self._closed or self._spare >= _MOST_SPARE)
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
            long = [worker for worker in self._workers if worker.computes_long()]
            if len(long) < len(os.sched_getaffinity(0)):
                return
            for worker in long:
                if worker.native_id and not worker.demoted:
                    worker.demoted = True
                    demote(worker.native_id)

    def close(self) -> None:
        """Blocks until every thread has ended, so stop the runs first."""
        with self._lock:
            self._closed = True
            workers = list(self._workers)
            while self._ready:
                self._ready.pop().inbox.put(None)
        for worker in workers:
            worker.join()
