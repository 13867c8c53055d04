"""The pool of Monty workers, and one run from its checkout to its outcome."""

import asyncio
import atexit
import contextlib
import hashlib
import os
import signal
import sys
import time
from functools import partial

import psutil
import pydantic_monty
from pydantic_monty import (
    AsyncMonty,
    AsyncMontySession,
    MontyCrashedError,
    MontyError,
    MontyRuntimeError,
    MontySyntaxError,
)

from toolcell.engines.base import EngineUnavailable, Failure, Host, Job, Outcome
from toolcell.engines.monty import failures
from toolcell.engines.monty.draft import Unsupported
from toolcell.engines.monty.fuel import FUEL_PER_SECOND, HAS_CPU_CLOCK, cpu_seconds
from toolcell.engines.monty.program import Program, build
from toolcell.engines.monty.session import Ended, Session, shims
from toolcell.engines.priority import CAN_DEMOTE, LONG_RUN, demote
from toolcell.record import Sandbox
from toolcell.script import TooComplex

_INLINE = 2048
"""Characters of source that are read on the event loop. More go to a thread."""
_MAX_IDLE = 16
_DAY = 86_400
_GRACE = 0.25
"""Seconds that one long operation may overrun the fuel before its worker is killed."""
_QUIET = 0.05


class _DeadOnArrival(Exception):
    """The worker died while it was idle. The run has done nothing yet, so it takes another."""


class _Exit:
    """A thread of Monty's that wakes while Python finalises aborts the process."""

    busy_at = float("-inf")

    @classmethod
    def wait(cls) -> None:
        time.sleep(max(0, cls.busy_at + _QUIET - time.monotonic()))


atexit.register(_Exit.wait)


class MontyEngine:
    """Each run gets a new interpreter, in a worker process that it holds until it ends."""

    def __init__(self) -> None:
        self._pool: AsyncMonty | None = None
        self._sandbox: Sandbox | None = None
        self._starting = asyncio.Lock()
        self._busy: set[int] = set()
        self._idle: set[int] = set()
        self._clearing: set[asyncio.Future[None]] = set()
        # The busy workers that still have their priority, and the CPU time at which they lose it.
        self._demote_at: dict[int, float] = {}
        self._upkeep: asyncio.TimerHandle | None = None

    async def start(self) -> Sandbox:
        await self._started()
        if self._sandbox is None:
            version = pydantic_monty.__version__
            digest = hashlib.sha256(repr((version, shims())).encode()).hexdigest()
            self._sandbox = Sandbox("monty", version, digest[:16])
        return self._sandbox

    async def _started(self) -> AsyncMonty:
        if self._pool is not None:
            return self._pool
        async with self._starting:
            if self._pool is None:
                try:
                    self._pool = await AsyncMonty(
                        # A run keeps its worker while it waits, so only the service may queue runs.
                        max_processes=1_000_000,
                        execution_clock="cpu" if HAS_CPU_CLOCK else "wall",
                        request_timeout=2 * _DAY,
                        feed_duration_limit_grace=_GRACE,
                    ).__aenter__()
                except (MontyError, OSError, RuntimeError) as error:
                    raise EngineUnavailable(
                        f"Monty's worker did not start: {error}. Reinstall pydantic-monty."
                    ) from error
                finally:
                    _Exit.busy_at = time.monotonic()
            return self._pool

    def pids(self) -> list[int]:
        """The live workers that have served a run, busy or idle."""
        self._forget_dead()
        return [*self._busy, *self._idle]

    def _forget_dead(self) -> None:
        self._idle = {pid for pid in self._idle if _is_ours(pid)}

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            self._idle.clear()
            try:
                await asyncio.gather(*self._clearing, return_exceptions=True)
                await pool.__aexit__(None, None, None)
            finally:
                _Exit.busy_at = time.monotonic()

    async def run(self, job: Job, host: Host) -> Outcome:
        host.meter.estimated = True
        size = len(job.script.code) + sum(len(skill.code) for skill in job.skills.values())
        try:
            program = build(job) if size <= _INLINE else await asyncio.to_thread(build, job)
        except Unsupported as error:
            return Outcome(failure=failures.unsupported(error.feature, error.line, error.hint))
        except (TooComplex, UnicodeEncodeError) as error:
            return Outcome(failure=Failure(kind="syntax", message=f"SyntaxError: {error}"))
        for _ in range(_MAX_IDLE):
            with contextlib.suppress(_DeadOnArrival):
                return await self._attempt(job, program, host)
        return Outcome(failure=_broken("no worker stayed alive"))

    async def _attempt(self, job: Job, program: Program, host: Host) -> Outcome:
        checkout = (await self._started()).checkout(
            limits={
                "max_memory": job.limits.memory,
                "max_feed_duration_secs": _budget(job),
                # The host counts tool calls, and everything else costs fuel.
                "max_suspensions": 2**62,
            },
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": job.seed},
            },
            assert_message_annotations=False,
        )
        try:
            worker = await checkout.__aenter__()
            outcome = None
            try:
                outcome = await self._run_on(worker, job, program, host)
            finally:
                if outcome is not None and outcome.failure is None:
                    self._hand_back(worker)
                else:
                    await worker.__aexit__(*sys.exc_info())
            return outcome
        except (MontyError, OSError, RuntimeError) as error:
            return Outcome(failure=_broken(error))
        finally:
            _Exit.busy_at = time.monotonic()

    def _hand_back(self, worker: AsyncMontySession) -> None:
        """The answer need not wait while the pool clears a worker whose script has ended."""
        clearing = asyncio.ensure_future(worker.__aexit__(None, None, None))
        self._clearing.add(clearing)
        clearing.add_done_callback(self._cleared)

    def _cleared(self, clearing: asyncio.Future[None]) -> None:
        self._clearing.discard(clearing)
        _Exit.busy_at = time.monotonic()
        if not clearing.cancelled():
            clearing.exception()  # The pool drops a worker that it could not clear.

    async def _run_on(
        self, worker: AsyncMontySession, job: Job, program: Program, host: Host
    ) -> Outcome:
        session = Session(job, program, host)
        pid = worker.worker_pid
        was_idle = pid in self._idle
        if pid is not None:
            self._idle.discard(pid)
            self._busy.add(pid)
            host.meter.resident = partial(_resident, pid)
        began, cpu_before = time.perf_counter(), cpu_seconds(pid)
        if CAN_DEMOTE and pid is not None:
            self._demote_at[pid] = (cpu_before or 0) + LONG_RUN
            self._keep_up_soon()
        result = failure = None
        try:
            result = await session.run(worker)
        except Ended as ended:
            failure = ended.failure
        except (MontyRuntimeError, MontySyntaxError) as error:
            spent = time.perf_counter() - began - session.waited >= _budget(job)
            failure = failures.explain(error, program, job.limits, spent=spent)
        except MontyCrashedError as error:
            if (
                was_idle
                and not (error.timed_out or session.began)
                and time.perf_counter() - began < _QUIET
            ):
                raise _DeadOnArrival from error
            failure = failures.reached("fuel", job.limits) if error.timed_out else _broken(error)
        finally:
            seconds = time.perf_counter() - began - session.waited
            cpu_after = cpu_seconds(pid)
            used = seconds if cpu_before is None or cpu_after is None else cpu_after - cpu_before
            fuel = (
                job.limits.fuel if failure and failure.limit == "fuel" else used * FUEL_PER_SECOND
            )
            host.meter.resident = None
            host.meter.seconds = seconds
            host.meter.fuel = min(int(fuel), job.limits.fuel)
            if pid is not None:
                self._release(worker, pid, stopped=failure is not None and failure.kind == "limit")
        return Outcome(result=result, failure=failure, warnings=tuple(session.warnings))

    def _keep_up_soon(self) -> None:
        if self._upkeep is None and self._demote_at:
            self._upkeep = asyncio.get_running_loop().call_later(LONG_RUN, self._demote_long_runs)

    def _demote_long_runs(self) -> None:
        for pid, allowed in list(self._demote_at.items()):
            if (cpu_seconds(pid) or 0) > allowed:
                del self._demote_at[pid]
                with contextlib.suppress(psutil.Error):
                    for thread in psutil.Process(pid).threads():
                        demote(thread.id)
        self._upkeep = None
        self._keep_up_soon()

    def _release(self, worker: AsyncMontySession, pid: int, *, stopped: bool) -> None:
        """The pool never shrinks by itself, and a limit leaves a worker's heap in doubt."""
        self._busy.discard(pid)
        demoted = CAN_DEMOTE and self._demote_at.pop(pid, None) is None
        if len(self._idle) >= _MAX_IDLE:
            self._forget_dead()
        if not (stopped or demoted) and len(self._idle) < _MAX_IDLE:
            self._idle.add(pid)
        elif worker.worker_pid == pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _is_ours(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return process.ppid() == os.getpid() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _resident(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def _budget(job: Job) -> float:
    return min(max(job.limits.fuel / FUEL_PER_SECOND, 1e-6), _DAY)


def _broken(error: Exception | str) -> Failure:
    message = f"Monty's worker process died or failed: {str(error)[:300]}"
    hint = "Run the script again, leaving out any writes that it already made."
    return Failure(kind="internal", message=message, hint=hint)
