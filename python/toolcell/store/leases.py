"""A process's right to act for a running run, and its renewal."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from weakref import WeakValueDictionary

from sqlalchemy import Connection, select, update

from toolcell.store.database import Database, clock
from toolcell.store.errors import Loss, StoreError
from toolcell.store.formats import tag
from toolcell.store.tables import runs

# A lease ends here before it does in the database, so a holder stops before it is replaced.
_MARGIN = 0.2


class Lease:
    """Held from `begin` or `resume` until `pause` or `finish`. Once lost, it stays lost."""

    def __init__(self, run_id: str, seconds: float) -> None:
        self.run_id = run_id
        self.on_lost: Callable[[str], None] | None = None
        self.lost: Loss | None = None
        self.holder = os.urandom(12).hex()
        self.seconds = seconds
        self.millis = round(seconds * 1000)
        self.renewed = time.monotonic()
        self.released = False

    def valid(self) -> bool:
        """Whether a write may still be sent. Ask just before sending."""
        return not (self.lost or self.released or self.lapsed())

    def lapsed(self) -> bool:
        return time.monotonic() - self.renewed > self.seconds * (1 - _MARGIN)

    def extend(self, asked_at: float) -> None:
        if not self.lapsed():
            self.renewed = max(self.renewed, asked_at)

    def lose(self, reason: Loss) -> None:
        if not (self.lost or self.released):
            self.lost = reason
            asyncio.get_running_loop().call_soon(self._announce, reason)

    def _announce(self, reason: Loss) -> None:
        if self.on_lost and not self.released:
            self.on_lost(reason)


def _look(connection: Connection, leases: Sequence[Lease]) -> dict[str | None, bool]:
    """For each lease that still stands, whether its run was cancelled."""
    query = select(runs.c.holder, runs.c.cancelled).where(
        runs.c.id.in_([tag(lease.run_id) for lease in leases]), runs.c.deadline.is_not(None)
    )
    return {row.holder: row.cancelled for row in connection.execute(query)}


def _renew(connection: Connection, leases: Sequence[Lease]) -> set[str]:
    # A row that is locked is tried again at the next beat, and delays no other lease.
    free = (
        select(runs.c.id)
        .where(
            runs.c.id.in_([tag(lease.run_id) for lease in leases]),
            runs.c.holder.in_([lease.holder for lease in leases]),
            runs.c.deadline > clock(connection),
        )
        .with_for_update(skip_locked=True)
    )
    renewal = update(runs).where(runs.c.id.in_(free))
    renewal = renewal.values(deadline=clock(connection) + leases[0].millis)
    return set(connection.scalars(renewal.returning(runs.c.holder)))


class Keeper:
    """Renews a store's leases together, and tells their holders of a cancel or a loss."""

    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._seconds = seconds
        self._beat = min(0.5, seconds / 8)
        # Weak, so that a run whose task died without finishing it lapses like any other.
        self._leases: WeakValueDictionary[str, Lease] = WeakValueDictionary()
        self._parting: set[str] = set()

    def keep(self, lease: Lease) -> None:
        self._leases[lease.holder] = lease

    def release(self, lease: Lease) -> None:
        lease.released = True
        self._leases.pop(lease.holder, None)

    @contextlib.contextmanager
    def parting(self, lease: Lease) -> Iterator[None]:
        """While the holder gives a lease up, its absence from the database is no loss."""
        self._parting.add(lease.holder)
        try:
            yield
        finally:
            self._parting.discard(lease.holder)

    def cancel(self, run_id: str) -> None:
        for lease in list(self._leases.values()):
            if lease.run_id == run_id:
                lease.lose("cancelled")

    async def renew_forever(self) -> None:
        while True:
            await asyncio.sleep(self._beat)
            with contextlib.suppress(StoreError):
                await self._renew()

    async def watch_forever(self) -> None:
        """Apart from renewal, which may be waiting on a database that hangs."""
        while True:
            await asyncio.sleep(self._beat)
            self._drop_lapsed()

    def _drop_lapsed(self) -> None:
        for lease in [lease for lease in self._leases.values() if lease.lapsed()]:
            self._drop(lease)

    def _drop(self, lease: Lease) -> None:
        if lease.holder not in self._parting:
            lease.lose("lost")
            self._leases.pop(lease.holder, None)

    async def _renew(self) -> None:
        leases = [lease for lease in self._leases.values() if not lease.lapsed()]
        if not leases:
            return
        standing = await self._database.run("read", lambda c: _look(c, leases), lane="leases")
        for lease in leases:
            if lease.holder not in standing:
                self._drop(lease)
            elif standing[lease.holder]:
                lease.lose("cancelled")
        asked_at = time.monotonic()
        due = [lease for lease in leases if asked_at - lease.renewed > self._seconds / 5]
        if due:
            # A renewal lost in a crash only ends a lease early, and `intend` asks the database.
            renewed = await self._database.run("relaxed", lambda c: _renew(c, due), lane="leases")
            for lease in due:
                if lease.holder in renewed:
                    lease.extend(asked_at)
