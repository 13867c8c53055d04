"""What is yet to be stored: batches of finished runs, and outcomes that an outage held up."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import JSON, Connection, Text, bindparam, cast, column, func, select, true

from toolcell.limits import MIB
from toolcell.store import states
from toolcell.store.database import Database, clock, upsert
from toolcell.store.errors import StoreError, Unavailable
from toolcell.store.formats import RunRow
from toolcell.store.tables import runs

_log = logging.getLogger("toolcell.store")

MAX_RUNS = 100_000
MAX_BYTES = 256 * MIB
_BATCH_RUNS = 1000
_BATCH_BYTES = 2 * MIB
_GATHER_SECONDS = 0.05
_RETRY_SECONDS = 0.5


class Finished(NamedTuple):
    row: RunRow
    state: bytes | None
    size: int


class _Owed(NamedTuple):
    work: Callable[[Connection], None]
    size: int
    after: Future[Any] | None


def _bulk_insert(connection: Connection) -> Any:
    """An INSERT of any number of rows, given as one JSON parameter that the database unpacks.

    Row by row, the driver would drop the GIL and queue for it again for each, and a busy event
    loop makes every such turn last milliseconds.
    """
    rows = bindparam("rows", type_=Text)
    if connection.dialect.name == "sqlite":
        each = func.json_each(rows)
    else:
        from sqlalchemy.dialects.postgresql import JSONB

        each = func.jsonb_array_elements(cast(rows, JSONB))
    row = each.table_valued(column("value", JSON)).c.value
    fields = [cast(row[i].as_string(), runs.c[name].type) for i, name in enumerate(RunRow._fields)]
    # Without a WHERE, SQLite reads ON CONFLICT as part of a join.
    source = select(*fields, clock(connection)).where(true())
    statement = upsert(connection, runs).from_select([*RunRow._fields, "ended_at"], source)
    return statement.on_conflict_do_nothing()


class Backlog:
    """Holds each item until it is stored. Storing one twice changes nothing."""

    def __init__(self, database: Database) -> None:
        self.finished: dict[str, Finished] = {}
        self.dropped = 0
        self.stuck = False
        self._database = database
        self._bytes = 0
        self._owed: list[_Owed] = []
        self._bulk: Any = None
        self._due = asyncio.Event()
        self._flushing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self.finished) + len(self._owed)

    @property
    def full(self) -> bool:
        return len(self.finished) >= MAX_RUNS or self._bytes >= MAX_BYTES

    @property
    def owes(self) -> bool:
        return bool(self._owed)

    def add(self, row: RunRow, state: bytes | None) -> None:
        if self.full:
            self.dropped += 1
            if self.dropped % 1000 == 1:
                _log.error("the store's queue is full: %d records lost so far", self.dropped)
        elif row.id not in self.finished:
            size = len(row.body) + len(state or b"")
            self.finished[row.id] = Finished(row, state, size)
            self._bytes += size
            self._due.set()

    def owe(
        self, work: Callable[[Connection], None], size: int = 0, after: Future[Any] | None = None
    ) -> None:
        """Retry `work` until it is stored, but not before the job `after` has ended.

        Nothing is dropped here. No run begins or writes during an outage, which bounds the list.
        """
        self._owed.append(_Owed(work, size, after))
        self._due.set()

    async def flush(self) -> None:
        """Store what was queued before the call. Raises Unavailable."""
        async with self._flushing:
            try:
                await self._pay()
                for batch in self._batches():
                    await self._store(batch)
            except Unavailable:
                self.stuck = True
                raise
            self.stuck = False

    async def flush_forever(self) -> None:
        while True:
            await self._due.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            self._due.clear()
            was_stuck = self.stuck
            try:
                await self.flush()
            except Unavailable as error:
                if not was_stuck:
                    _log.warning("%s; records wait in memory until it is back", error)
                await asyncio.sleep(_RETRY_SECONDS)
            if self:
                self._due.set()

    async def _pay(self) -> None:
        for owed in [owed for owed in self._owed if owed.after is None or owed.after.done()]:
            try:
                await self._database.run("durable", owed.work, lane="backlog", size=owed.size)
            except Unavailable:
                raise
            except StoreError as error:
                _log.error("an outcome was not stored: %s", error)
            self._owed.remove(owed)

    def _batches(self) -> Iterator[list[Finished]]:
        batch: list[Finished] = []
        size = 0
        for run in list(self.finished.values()):
            if batch and (len(batch) == _BATCH_RUNS or size + run.size > _BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(run)
            size += run.size
        if batch:
            yield batch

    async def _store(self, batch: Sequence[Finished]) -> None:
        size = sum(run.size for run in batch)
        try:
            work = partial(self._insert, batch=batch)
            await self._database.run("relaxed", work, lane="backlog", size=size)
        except Unavailable:
            raise
        except StoreError as error:
            # One record that the database refuses must not take its batch with it.
            if len(batch) > 1:
                for run in batch:
                    await self._store([run])
                return
            self.dropped += 1
            _log.error("the record of run %s was not stored: %s", batch[0].row.id, error)
        for run in batch:
            del self.finished[run.row.id]
        self._bytes -= size

    def _insert(self, connection: Connection, batch: Sequence[Finished]) -> None:
        if self._bulk is None:
            self._bulk = _bulk_insert(connection)
        plain = []
        for row, state, size in batch:
            if state is None and size <= _BATCH_BYTES:
                plain.append(row)
                continue
            one = upsert(connection, runs).values(**row._asdict(), ended_at=clock(connection))
            if connection.scalar(one.on_conflict_do_nothing().returning(runs.c.id)):
                states.replace(connection, row.id, state)
        if plain:
            connection.execute(self._bulk, {"rows": msgspec.json.encode(plain).decode()})
