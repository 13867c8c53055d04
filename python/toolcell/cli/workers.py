"""`serve --workers N`: a supervisor, and N processes that share a port and a store.

The supervisor starts no thread and no event loop, so it can fork. A worker therefore has the very
policies that were loaded at the start, even one that replaces another after the files changed.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import click
import structlog
from msgspec.structs import replace
from opentelemetry import trace
from prometheus_client.multiprocess import mark_process_dead

from toolcell.cli.failures import Failure, explained
from toolcell.cli.local import complete
from toolcell.cli.serving import Plan, announce, bound_socket, check_address, on_port
from toolcell.service import Settings, Toolcell
from toolcell.service.memory import default_max_memory
from toolcell.service.sandboxes import Sandboxes

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_FIRST_DELAY, _LONGEST_DELAY, _STEADY = 0.25, 30.0, 10.0
# Beyond the drain, a worker needs time to close its servers and its store.
_CLOSING = 20.0

log = structlog.get_logger()

Work = Callable[[Callable[[str], None]], None]


def share_of(settings: Settings, workers: int) -> Settings:
    """One worker's part of the service's bounds, so that together they never pass them."""
    per_tenant = settings.max_runs_per_tenant
    for flag, most in (("--max-runs", settings.max_runs), ("--max-runs-per-tenant", per_tenant)):
        if most is not None and most < workers:
            raise Failure(f"{flag} is divided among the workers, so it must be at least {workers}")
    return replace(
        settings,
        shared_store=True,
        max_runs=settings.max_runs // workers,
        max_runs_per_tenant=per_tenant and per_tenant // workers,
        max_memory=max((settings.max_memory or default_max_memory()) // workers, 1),
    )


async def _prepare(plan: Plan) -> None:
    """Load the skills, migrate the store and build the runtime, with no tool server started."""
    async with Toolcell(plan.policies, plan.settings).store:
        pass
    sandboxes = Sandboxes()
    try:
        for engine in {policy.engine for policy in plan.policies.values()}:
            await sandboxes.get(engine)
    finally:
        await sandboxes.close()


class _Child:
    """A forked process, which reports once: that it is ready, or why it cannot start."""

    def __init__(self, work: Work, disown: Callable[[], None]) -> None:
        self.reports, theirs = multiprocessing.Pipe(duplex=False)
        self.born = time.monotonic()
        self.url: str | None = None
        self.problem: str | None = None
        self.process = multiprocessing.get_context("fork").Process(
            target=self._live, args=(work, disown, theirs)
        )
        # Until the child has its own handlers, a signal to it would be taken for one to us.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            theirs.close()

    def _live(self, work: Work, disown: Callable[[], None], reports: Connection) -> None:
        disown()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        try:
            with explained():
                work(lambda url: reports.send((url, None)))
        except click.ClickException as failure:
            reports.send((None, failure.message))
            sys.exit(failure.exit_code)
        except click.exceptions.Exit as leaving:
            sys.exit(leaving.exit_code)

    def listen(self) -> None:
        if not self.reports.closed and self.reports.poll():
            with contextlib.suppress(EOFError):
                self.url, self.problem = self.reports.recv()
            self.reports.close()

    def bury(self) -> str:
        """Why it ended."""
        self.process.join()
        mark_process_dead(self.process.pid)  # type: ignore[no-untyped-call]
        self.listen()
        self.reports.close()
        status = self.process.exitcode or 0
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return self.problem or f"a worker {ending}"


class _Supervisor:
    def __init__(self, plan: Plan, workers: int, holder: socket.socket) -> None:
        self._plan, self._wanted, self._holder = plan, workers, holder
        self._children: list[_Child] = []
        self._signals = 0
        # Only we hold the writing end, so workers see it close whether we stop or are killed.
        self._lifeline, self._held = os.pipe()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

    def _disown(self) -> None:
        # Out of the terminal's group, so that Ctrl-C reaches a worker once, through us.
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.close(self._held)
        for ours in (self._holder, self._woken, self._waker):
            ours.close()

    def _start_worker(self) -> None:
        def work(on_ready: Callable[[str], None]) -> None:
            structlog.contextvars.bind_contextvars(worker=os.getpid())
            complete(on_port(self._plan, on_ready, self._lifeline))
            # A forked process runs no exit hooks, so its last spans would be lost.
            getattr(trace.get_tracer_provider(), "shutdown", lambda: None)()

        self._children.append(_Child(work, self._disown))

    def _wait(self, timeout: float | None = None) -> list[_Child]:
        """Wait for a signal, a report or a death. Gives the dead."""
        sentinels = [child.process.sentinel for child in self._children]
        reports = [child.reports for child in self._children if not child.reports.closed]
        ready = wait([self._woken, *sentinels, *reports], timeout)
        if self._woken in ready:
            self._signals += len(self._woken.recv(64))
        for child in self._children:
            child.listen()
        dead = [child for child in self._children if child.process.sentinel in ready]
        self._children = [child for child in self._children if child not in dead]
        return dead

    def prepare(self) -> None:
        self._children.append(_Child(lambda _: asyncio.run(_prepare(self._plan)), self._disown))
        while self._children:
            for child in self._wait():
                why = child.bury()
                if child.process.exitcode and not self._signals:
                    raise Failure(why)
            if self._signals:
                self._hurry()

    def start(self) -> None:
        """A worker that fails now would fail again, so it ends the service."""
        while len(self._children) < self._wanted and not self._signals:
            self._start_worker()
        while not self._signals:
            for child in self._wait():
                raise Failure(child.bury())
            if all(urls := [child.url or "" for child in self._children]):
                log.info("workers ready", pids=[child.process.pid for child in self._children])
                announce(urls[0])
                return

    def keep_up(self) -> None:
        """Replace each worker that dies, more slowly while they die young."""
        delay, due = 0.0, 0.0
        while not self._signals:
            missing = len(self._children) < self._wanted
            if missing and time.monotonic() >= due:
                self._start_worker()
                continue
            for child in self._wait(max(due - time.monotonic(), 0) if missing else None):
                young = child.url is None or time.monotonic() - child.born < _STEADY
                delay = min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY) if young else 0
                due = time.monotonic() + delay
                log.error("worker lost", pid=child.process.pid, why=child.bury(), restart_in=delay)

    def _hurry(self) -> None:
        for child in self._children:
            child.process.terminate()

    def stop(self) -> None:
        os.close(self._held)
        deadline = time.monotonic() + self._plan.listening.drain + _CLOSING
        passed_on = 1
        while self._children and (left := deadline - time.monotonic()) > 0:
            if self._signals > passed_on:
                passed_on = self._signals
                self._hurry()
            for child in self._wait(left):
                child.bury()
        for child in self._children:
            child.process.kill()
            log.error("worker did not stop", pid=child.process.pid, why=child.bury())


def supervise(plan: Plan, workers: int) -> None:
    """Serve with that many processes until a signal, and then drain them all. Raises Failure.

    PROMETHEUS_MULTIPROC_DIR must name an empty folder.
    """
    settings = share_of(plan.settings, workers)
    # Without this, a second service with workers would share the first one's port in silence.
    check_address(plan.listening)
    listening = replace(plan.listening, reuse_port=True)
    with bound_socket(listening) as holder:
        listening = replace(listening, port=holder.getsockname()[1])
        supervisor = _Supervisor(Plan(plan.policies, settings, listening), workers, holder)
        try:
            supervisor.prepare()
            supervisor.start()
            supervisor.keep_up()
        finally:
            supervisor.stop()
