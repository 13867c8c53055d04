"""Sets of small values that expire, shared by all replicas."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal

from sqlalchemy import Connection, case, select

from toolcell.store.database import clock, now, upsert
from toolcell.store.rows import tag
from toolcell.store.tables import notes

Topic = Literal["sources", "memory", "probe"]

_KEYS_PER_QUERY = 500


def add(
    connection: Connection, topic: Topic, key: str, values: Iterable[bytes], ttl: float
) -> None:
    """Adding a value again never brings its expiry forward."""
    expires_at = now(connection) + round(ttl * 1000)
    later = case((notes.c.expires_at > expires_at, notes.c.expires_at), else_=expires_at)
    statement = upsert(connection, notes).on_conflict_do_update(
        index_elements=["topic", "name", "digest"], set_={"expires_at": later}
    )
    # Sorted, to avoid deadlocks.
    for value in sorted(values):
        row = {"topic": topic, "name": tag(key), "digest": hashlib.sha256(value).hexdigest()}
        connection.execute(statement, {**row, "value": value, "expires_at": expires_at})


def load(connection: Connection, topic: Topic, keys: Sequence[str]) -> dict[str, list[bytes]]:
    """The unexpired values of each key that has any."""
    by_tag = {tag(key): key for key in keys}
    tags = list(by_tag)
    found: dict[str, list[bytes]] = {}
    for start in range(0, len(tags), _KEYS_PER_QUERY):
        query = select(notes.c.name, notes.c.value).where(
            notes.c.topic == topic,
            notes.c.name.in_(tags[start : start + _KEYS_PER_QUERY]),
            notes.c.expires_at > clock(connection),
        )
        for row in connection.execute(query.order_by(notes.c.expires_at, notes.c.digest)):
            found.setdefault(by_tag[row.name], []).append(row.value)
    return found
