"""The store as the service sees it."""

import asyncio
import builtins
import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Self

from sqlalchemy import Connection

from toolcell.contract import CallStatus, Decision
from toolcell.record import Approval, Filter, Listing, Record, Write
from toolcell.store import approvals as approval_rows
from toolcell.store import lifecycle, notes, reading, states, upkeep, writes
from toolcell.store.backlog import Backlog
from toolcell.store.database import Database
from toolcell.store.errors import LeaseLost, Unavailable
from toolcell.store.formats import run_row, tag, to_millis, unpack
from toolcell.store.leases import Keeper, Lease
from toolcell.store.quotas import Quota
from toolcell.store.upgrade import upgrade

_log = logging.getLogger("toolcell.store")

DAY = 86400.0
# A short retention must not make a session forget what it has read.
_SOURCES_AT_LEAST = 90 * DAY
_RUN_ID = re.compile(r"ex_([0-9a-f]{12})[0-9a-f]{20}")


def _may_be_queued(run_id: str) -> bool:
    # An id dates from its run's start, and the longest timeout is a day.
    match = _RUN_ID.fullmatch(run_id)
    return match is not None and abs(time.time() - int(match[1], 16) / 1000) < 1.1 * DAY


class Store:
    """Runs, approvals, quotas and the mutation log. Any method may raise StoreError.

    A `state` is opaque bytes that are kept beside a record and never shown in it. A `retention` of
    None deletes nothing. Set `shared` when other processes add runs to the same SQLite file.
    """

    def __init__(
        self, url: str | None = None, *, retention: float | None = 30 * DAY, lease: float = 15.0
    ) -> None:
        self._database = Database(url)
        self._backlog = Backlog(self._database)
        self._keeper = Keeper(self._database, lease)
        self._retention = retention
        self._lease = lease
        self._tasks: builtins.list[asyncio.Task[None]] = []
        self.shared = self._database.postgres
        self.name = self._database.name

    @property
    def problem(self) -> str | None:
        """Why the store is not healthy."""
        if not self._tasks:
            return "the store is not open"
        if self._backlog.stuck or self._backlog.full:
            return self._database.problem or f"{self.queued:,} records wait to be stored"
        return self._database.problem

    @property
    def healthy(self) -> bool:
        return self.problem is None

    @property
    def queued(self) -> int:
        """How many records and outcomes are only in memory."""
        return len(self._backlog)

    @property
    def full(self) -> bool:
        """Whether `add` would drop its record."""
        return self._backlog.full

    @property
    def dropped(self) -> int:
        """How many records `add` has lost."""
        return self._backlog.dropped

    async def open(self) -> None:
        """Create or migrate the database, and start the background work."""
        try:
            await asyncio.to_thread(upgrade, self._database)
        except BaseException:
            self._database.engine.dispose()
            raise
        self._database.problem = None
        loops = [
            self._backlog.flush_forever(),
            self._keeper.renew_forever(),
            self._keeper.watch_forever(),
            upkeep.reap_forever(self._database, self._lease),
        ]
        if self._retention is not None:
            loops.append(upkeep.prune_forever(self._database, self._retention))
        self._tasks = [asyncio.create_task(loop, name="toolcell-store") for loop in loops]

    async def close(self) -> None:
        """Store what is queued, or log how much is lost. A closed store cannot be opened again."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        try:
            if tasks:
                await asyncio.wait(tasks)
                await self._backlog.flush()
        except Unavailable as error:
            _log.error("%d records and outcomes were not stored: %s", self.queued, error)
        finally:
            await self._database.close()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def add(self, record: Record, state: bytes | None = None) -> None:
        """Queue a finished run that never called `begin`."""
        self._backlog.add(run_row(record), state)

    async def flush(self) -> None:
        """Store what is queued, now."""
        if self._backlog:
            await self._backlog.flush()

    async def begin(
        self, record: Record, *, key: str | None = None, body_digest: str = ""
    ) -> Lease | Record:
        """Store a running run, or give the record of the run that already has `key`.

        Raises Conflict if the key came with another body, or `record.applies` was applied before.
        """
        if record.applies in self._backlog.finished:
            await self.flush()
        row, lease, applies = run_row(record), Lease(record.id, self._lease), record.applies
        first = await self._database.run(
            "durable",
            lambda c: lifecycle.begin(c, row, lease, key, body_digest, applies),
            size=len(row.body),
        )
        if first is not None:
            return _shown(first)
        self._keeper.keep(lease)
        return lease

    async def log_write_intent(
        self,
        lease: Lease,
        write: Write | None,
        *,
        approval: tuple[str, str] | None = None,
        quotas: Sequence[Quota] = (),
    ) -> None:
        """Check the lease, use the approval (call id, digest) and quotas, and log the write.

        All happens or nothing does. The call may be sent only if this returns.
        Raises LeaseLost, NotApproved, QuotaExceeded, or Conflict for a call that is already logged.
        """
        self._require(lease)
        attempt, asked_at = os.urandom(8).hex(), time.monotonic()
        job = self._database.submit(
            "durable", lambda c: writes.intend(c, lease, write, approval, quotas, attempt)
        )
        withdraw = partial(writes.withdraw, run_id=lease.run_id, attempt=attempt)
        try:
            await self._database.wait(job)
            lease.extend(asked_at)
            # The process may have stalled since the database looked at the lease.
            self._require(lease)
        except (Unavailable, LeaseLost, asyncio.CancelledError) as error:
            if isinstance(error, LeaseLost):
                lease.lose(error.reason)
            # The intent may be committed all the same, for a write that will not be sent.
            if write is not None:
                self._backlog.owe(withdraw, after=job)
            raise

    intend = log_write_intent

    async def allow(self, lease: Lease, approval: Approval) -> None:
        """Add an approval that was given beforehand. Raises LeaseLost."""
        await self._database.run(
            "durable", lambda c: approval_rows.add(c, writes.hold(c, lease).id, [approval])
        )

    async def settle(self, run_id: str, call_id: str, status: CallStatus) -> None:
        """Log a write's outcome: now, or when the database is back. Needs no lease."""
        work = partial(writes.settle, run_id=run_id, call_id=call_id, status=status)
        await self._insist(work, work)

    async def pause(
        self,
        lease: Lease,
        record: Record,
        state: bytes,
        approvals: Sequence[Approval],
        expires_at: datetime,
    ) -> None:
        """Store a run that waits, and release its lease. A call keeps the approval it has.

        Raises LeaseLost, or Conflict if the run was cancelled; the caller must then `finish` it.
        """
        row = run_row(record)
        with self._keeper.parting(lease):
            await self._database.run(
                "durable",
                lambda c: lifecycle.pause(c, lease, row, state, approvals, to_millis(expires_at)),
                size=len(row.body) + len(state),
            )
            self._keeper.release(lease)

    async def finish(self, lease: Lease, record: Record, state: bytes | None = None) -> None:
        """Store the final record: now, or when the database is back.

        Raises LeaseLost if somebody else ended the run.
        """
        try:
            row = run_row(record)
            work = partial(
                lifecycle.finish,
                holder=lease.holder,
                row=row,
                state=state,
                interrupted=reading.was_interrupted(record),
            )
            size = len(row.body) + len(state or b"")
            with self._keeper.parting(lease):
                await self._insist(partial(work, late=False), partial(work, late=True), size)
        finally:
            self._keeper.release(lease)

    async def resume(
        self, run_id: str, decisions: Sequence[Decision], *, by: str | None
    ) -> tuple[Lease, Record, bytes]:
        """Take over a paused run and record the decisions. The record keeps its `pending`.

        Raises Conflict if the run is not paused or has expired, or a call is not waiting.
        """
        size = await self._state_size(run_id)
        lease = Lease(run_id, self._lease)
        record, state = await self._database.run(
            "durable", lambda c: lifecycle.resume(c, lease, decisions, by), size=size
        )
        self._keeper.keep(lease)
        return lease, record, state

    async def cancel(self, run_id: str) -> Record:
        """End a paused run, or tell a running one's holder to. Raises Conflict if it has ended."""
        record = await self._database.run("durable", lambda c: lifecycle.cancel(c, run_id))
        self._keeper.cancel(run_id)
        return _shown(record)

    async def get(self, run_id: str, *, tenant: str | None) -> Record | None:
        if queued := self._backlog.finished.get(run_id):
            return unpack(queued.row.body, Record) if queued.row.tenant == tag(tenant) else None
        if self._backlog.owes:
            await self._catch_up()
        find = partial(reading.find, run_id=run_id, tenant=tenant)
        record, overdue = await self._database.run("read", find)
        if overdue:
            with contextlib.suppress(Unavailable):
                await self._database.run("durable", lambda c: lifecycle.reap(c, run_id))
            record, _ = await self._database.run("read", find)
        elif record is None and _may_be_queued(run_id):
            # Another process may have answered its caller and not yet written its batch.
            for delay in (0.03, 0.06, 0.12, 0.25, 0.5) if self.shared else (0.1,):
                await asyncio.sleep(delay)
                record, _ = await self._database.run("read", find)
                if record is not None:
                    break
        return record and _shown(record)

    async def state(self, run_id: str) -> bytes | None:
        if queued := self._backlog.finished.get(run_id):
            return queued.state
        size = await self._state_size(run_id)
        return await self._database.run("read", lambda c: states.load(c, tag(run_id)), size=size)

    async def list(
        self,
        filter: Filter,
        *,
        tenant: str | None,
        policy: str | None = None,
        subject: str | reading.Anyone | None = reading.ANY,
    ) -> Listing:
        """A page, newest first. `policy` and `subject` bound what `filter` can reach."""
        await self._catch_up()
        return await self._database.run(
            "read", lambda c: reading.page(c, filter, tenant, policy, subject)
        )

    async def mark_sources(self, scope: str, sources: Iterable[str]) -> None:
        """Note, durably, that a session has called these sources of flows."""
        values = [source.encode("utf-8", "surrogatepass") for source in sources]
        ttl = max(self._retention or 0, _SOURCES_AT_LEAST)
        await self._database.run("durable", lambda c: notes.add(c, "sources", scope, values, ttl))

    async def sources(self, scope: str) -> frozenset[str]:
        found = await self._database.run("read", lambda c: notes.load(c, "sources", [scope]))
        return frozenset(value.decode("utf-8", "surrogatepass") for value in found.get(scope, ()))

    async def remember(self, key: str, value: bytes, ttl: float) -> None:
        await self._database.run(
            "relaxed", lambda c: notes.add(c, "memory", key, [value], ttl), size=len(value)
        )

    async def recall(self, keys: Sequence[str]) -> dict[str, builtins.list[bytes]]:
        """The distinct unexpired values under each key. A key with none is left out."""
        return await self._database.run("read", lambda c: notes.load(c, "memory", keys))

    def _require(self, lease: Lease) -> None:
        if not lease.valid():
            lease.lose("lost")
            raise LeaseLost(lease.run_id, lease.lost or "lost")

    async def _state_size(self, run_id: str) -> int:
        return await self._database.run("read", lambda c: states.size(c, tag(run_id)))

    async def _catch_up(self) -> None:
        # A database that is full can still be read, and a reader should not wait on its retries.
        if not self._backlog.stuck:
            with contextlib.suppress(Unavailable):
                await self.flush()

    async def _insist(
        self, work: Callable[[Connection], None], again: Callable[[Connection], None], size: int = 0
    ) -> None:
        job = self._database.submit("durable", work)
        try:
            await self._database.wait(job, size)
        except Unavailable:
            self._backlog.owe(again, size)
        except asyncio.CancelledError:
            self._backlog.owe(again, size)
            raise


def _shown(record: Record) -> Record:
    """A resumed run's stored body still lists what it waited for."""
    if record.result.status == "running":
        record.result.pending = []
    return record
