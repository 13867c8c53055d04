"""Takes a run from admission to its record."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import structlog
from msgspec import Struct
from msgspec.structs import replace

from toolcell import logs, tracing
from toolcell.broker import Errand, Journal, Tenure
from toolcell.contract import Error, Refused, Result
from toolcell.engines.base import Engine
from toolcell.policy import Policy
from toolcell.record import Record
from toolcell.service.admission import Admission
from toolcell.service.attempt import Attempt
from toolcell.service.recording import keep, recorded
from toolcell.service.records import Records
from toolcell.service.sandboxes import Sandboxes
from toolcell.service.toolbox import Toolbox
from toolcell.store import Lease, Store

_log = structlog.get_logger("toolcell")


class Launch(Struct, kw_only=True):
    """A run that is ready to go. `record.result` is not read."""

    record: Record
    journal: Journal
    toolbox: Toolbox
    first: bool = True
    offline: bool = False
    lease: Lease | None = None
    answers: Mapping[str, str] = {}


Claim = Callable[[Launch], Awaitable[Result | None]]
"""Takes the run in the store. A result in return is the answer, and nothing runs."""


class _Caller:
    attempt: Attempt | None = None
    gone: Error | None = None

    def __init__(self) -> None:
        self.answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

    def tell(self, outcome: Result | Exception) -> None:
        if self.answer.done():
            if not isinstance(outcome, Result | Refused):
                _log.error("run_failed", exc_info=outcome)
        elif isinstance(outcome, Exception):
            self.answer.set_exception(outcome)
        else:
            self.answer.set_result(outcome)


class Runner:
    """Each run has a task of its own, so that a caller who hangs up cannot cut its record short."""

    def __init__(
        self, store: Store, records: Records, sandboxes: Sandboxes, admission: Admission
    ) -> None:
        self._store, self._records = store, records
        self._sandboxes, self._admission = sandboxes, admission
        self.observers: set[Callable[[Policy, Result], None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(
        self, launch: Launch, claim: Claim | None = None, *, on_hang_up: Error | None
    ) -> Result:
        """With no `on_hang_up`, the run goes on without its caller. Raises Refused."""
        if self._store.full:
            raise Refused(503, "the store is unavailable, and runs are piling up", retry_after=5)
        tenant, caller = launch.record.grant.tenant, _Caller()
        self._admission.enter(tenant)
        task = asyncio.create_task(self._run(launch, claim, caller))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            return await caller.answer
        except asyncio.CancelledError:
            caller.gone = on_hang_up
            if caller.attempt and on_hang_up:
                caller.attempt.stop(on_hang_up)
            raise

    async def _run(self, launch: Launch, claim: Claim | None, caller: _Caller) -> None:
        structlog.contextvars.bind_contextvars(run=launch.record.id)
        try:
            engine, launch.record.sandbox = await self._sandboxes.get(launch.journal.usage.engine)
            if claim and (answer := await claim(launch)):
                return caller.tell(answer)
            with tracing.span("replay" if launch.offline else "run") as span:
                result = await self._attempt(launch, engine, caller)
                if span.is_recording():
                    named = {f"toolcell.{key}": v for key, v in _facts(launch, result).items()}
                    tracing.describe(span, named, result.error.kind if result.error else None)
            caller.tell(result)
            if not launch.offline and (self.observers or not logs.is_quiet()):
                # After the caller has been woken, which need not wait for it.
                asyncio.get_running_loop().call_soon(self._report, launch, result)
        except Exception as error:
            caller.tell(error)
        finally:
            caller.answer.cancel()
            self._admission.leave(launch.record.grant.tenant)

    async def _attempt(self, launch: Launch, engine: Engine, caller: _Caller) -> Result:
        record, journal = launch.record, launch.journal
        errand = self._errand(launch)
        attempt = caller.attempt = Attempt(errand, journal, engine, first=launch.first)
        if launch.lease:
            errand.tenure.hold(launch.lease)
        if caller.gone:
            attempt.stop(caller.gone)
        self._admission.attempts.add(attempt)
        try:
            result = await attempt.run()
        finally:
            self._admission.attempts.discard(attempt)
        if not launch.offline:
            await keep(record, result, journal, errand)
        # A cancelled task's traceback can keep the journal until the next collection.
        for entry in journal.entries:
            entry.value = b""
        return result

    def _report(self, launch: Launch, result: Result) -> None:
        _log.info("run", **_facts(launch, result))
        for observer in [*self.observers]:
            observer(launch.toolbox.policy, result)

    def _errand(self, launch: Launch) -> Errand:
        record, journal, toolbox = launch.record, launch.journal, launch.toolbox
        return Errand(
            run_id=record.id,
            origin=record.applies or record.id,
            policy=toolbox.policy,
            grant=record.grant,
            limits=record.limits,
            catalog=toolbox.view(
                read_only=journal.request.mode == "read", client_tools=journal.client_tools
            ),
            upstreams=toolbox.upstreams,
            tenure=Tenure(self._store, lambda: running(launch)),
            find_run=self._records.own,
            approvals={approval.call_id: approval for approval in record.approvals},
            answers=launch.answers,
            offline=launch.offline,
        )


def _facts(launch: Launch, result: Result) -> dict[str, str | float | None]:
    """What the log and the trace say of a run: nothing that a script or a tool wrote."""
    usage, error, grant = result.usage, result.error, launch.record.grant
    return {
        "run": result.id,
        "status": result.status,
        "error": error.kind if error else None,
        "limit": error.limit if error else None,
        "policy": launch.toolbox.policy.name,
        "engine": usage.engine,
        "mode": launch.journal.request.mode,
        "subject": grant.subject,
        "tenant": grant.tenant,
        "wall_ms": usage.wall_ms,
        "fuel": usage.fuel,
        "tool_calls": usage.tool_calls,
        "writes": usage.writes,
        "bytes_read": usage.bytes_read,
        "bytes_returned": usage.bytes_returned,
    }


def running(launch: Launch) -> Record:
    """The record of a run that is in progress."""
    journal = launch.journal
    result = Result(id=launch.record.id, status="running", usage=replace(journal.usage))
    return recorded(launch.record, result, journal, launch.toolbox.policy)
