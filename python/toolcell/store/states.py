"""A run's opaque state, in parts small enough that no statement is long or holds the GIL."""

from sqlalchemy import Connection, delete, insert, select

from toolcell.limits import MIB
from toolcell.store.tables import states

PART = 2 * MIB


def replace(connection: Connection, run: str, state: bytes | None) -> None:
    connection.execute(delete(states).where(states.c.run_id == run))
    if state is not None:
        for part, start in enumerate(range(0, len(state) or 1, PART)):
            row = {"run_id": run, "part": part, "data": state[start : start + PART]}
            connection.execute(insert(states), row)


def load(connection: Connection, run: str) -> bytes | None:
    query = select(states.c.data).where(states.c.run_id == run).order_by(states.c.part)
    parts = connection.scalars(query).all()
    return b"".join(parts) if parts else None


def load_locked(connection: Connection, run: str) -> bytes:
    """Part by part, so that the holder of the run's lock never looks stalled to PostgreSQL."""
    query = select(states.c.data).where(states.c.run_id == run)
    parts: list[bytes] = []
    while part := connection.scalar(query.where(states.c.part == len(parts))):
        parts.append(part)
    return b"".join(parts)


def size(connection: Connection, run: str) -> int:
    """An upper bound, in bytes."""
    return PART * len(connection.scalars(select(states.c.part).where(states.c.run_id == run)).all())
