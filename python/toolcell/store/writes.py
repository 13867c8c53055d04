"""The mutation log: the one transaction that lets a write go, and the write's outcome."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, Row, select, update

from toolcell.contract import CallStatus
from toolcell.record import Write
from toolcell.store import approvals, quotas
from toolcell.store.database import clock, now, upsert
from toolcell.store.errors import Conflict, LeaseLost
from toolcell.store.formats import from_millis, pack, tag, unpack
from toolcell.store.leases import Lease
from toolcell.store.tables import runs, writes


def hold(connection: Connection, lease: Lease) -> Row[*tuple[Any, ...]]:
    """Lock the run's row, if the lease stands. Raises LeaseLost."""
    query = select(
        runs.c.id, runs.c.tenant, runs.c.policy, runs.c.writes, runs.c.deadline, runs.c.cancelled
    ).where(
        runs.c.id == tag(lease.run_id), runs.c.holder == lease.holder, runs.c.status == "running"
    )
    row = connection.execute(query.with_for_update()).first()
    # The clock is read after the lock, which may have been long in coming.
    if row is None or row.deadline <= now(connection):
        raise LeaseLost(lease.run_id)
    if row.cancelled:
        raise LeaseLost(lease.run_id, "cancelled")
    return row


def intend(
    connection: Connection,
    lease: Lease,
    write: Write | None,
    approval: tuple[str, str] | None,
    wanted: Sequence[quotas.Quota],
    attempt: str,
) -> None:
    run = hold(connection, lease)
    count = run.writes
    if write is not None:
        count += 1
        intent = upsert(connection, writes).values(
            run_id=run.id,
            call_id=tag(write.call_id),
            number=count,
            attempt=attempt,
            status="unknown",
            sent_at=clock(connection),
            body=pack(write),
        )
        if not connection.scalar(intent.on_conflict_do_nothing().returning(writes.c.number)):
            raise Conflict(f"call {write.call_id!r} is already in the log, and is never sent twice")
    if approval is not None:
        approvals.use(connection, run.id, *approval)
    # Renewal skips locked rows, so a run that writes without pause renews its own lease.
    renewal = update(runs).values(writes=count, deadline=clock(connection) + lease.millis)
    connection.execute(renewal.where(runs.c.id == run.id))
    # Last, since other runs wait for these locks.
    quotas.use(connection, run.tenant, run.policy, wanted)


def settle(connection: Connection, run_id: str, call_id: str, status: CallStatus) -> None:
    """A known outcome is final."""
    connection.execute(
        update(writes)
        .where(writes.c.run_id == tag(run_id), writes.c.call_id == tag(call_id))
        .where(writes.c.status == "unknown")
        .values(status=status, settled_at=clock(connection))
    )


def withdraw(connection: Connection, run_id: str, attempt: str) -> None:
    """Mark an intent as never sent, if this attempt did log it."""
    connection.execute(
        update(writes)
        .where(writes.c.run_id == tag(run_id), writes.c.attempt == attempt)
        .values(status="cancelled", settled_at=clock(connection))
    )


def load(connection: Connection, run: str) -> list[Write]:
    query = select(writes).where(writes.c.run_id == run).order_by(writes.c.number)
    return [
        replace(
            unpack(row.body, Write),
            status=row.status,
            sent_at=from_millis(row.sent_at),
            settled_at=None if row.settled_at is None else from_millis(row.settled_at),
        )
        for row in connection.execute(query)
    ]
