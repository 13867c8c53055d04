"""The shop's data in SQLite, and a private copy of it for each session."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator

from bench.tau2.data import Change, Row, Tables

MAX_SESSIONS = 256

_LATER_FIELDS = (
    "cancel_reason",
    "exchange_items",
    "exchange_new_items",
    "exchange_payment_method_id",
    "exchange_price_difference",
    "return_items",
    "return_payment_method_id",
)
# Rows stay JSON text: the score depends on the order of lists and on each digit of a float.
_SCHEMA = "CREATE TABLE rows (kind TEXT, key TEXT, body TEXT, UNIQUE (kind, key))"


class Rejected(Exception):
    """A call that fails and changes nothing. The message is what the agent reads."""


class Database:
    """One private copy, in memory."""

    def __init__(self, image: bytes) -> None:
        self.connection = sqlite3.connect(":memory:")
        self.connection.deserialize(image)

    def get(self, table: str, key: str, missing: str) -> Row:
        query = "SELECT body FROM rows WHERE kind = ? AND key = ?"
        found = self.connection.execute(query, (table, key)).fetchone()
        if found is None:
            raise Rejected(missing)
        row: Row = json.loads(found[0])
        return row

    def all(self, table: str) -> Iterator[Row]:
        query = "SELECT body FROM rows WHERE kind = ? ORDER BY rowid"
        return (json.loads(body) for (body,) in self.connection.execute(query, (table,)).fetchall())

    def put(self, table: str, key: str, row: Row) -> Row:
        query = "UPDATE rows SET body = ? WHERE kind = ? AND key = ?"
        self.connection.execute(query, (json.dumps(row), table, key))
        return row


class Shop:
    """The starting data, and at most `max_sessions` copies of it."""

    def __init__(self, tables: Tables, max_sessions: int = MAX_SESSIONS) -> None:
        orders = {
            key: order | {name: order.get(name) for name in _LATER_FIELDS}
            for key, order in tables.orders.items()
        }
        named = {"products": tables.products, "users": tables.users, "orders": orders}
        self._start = {
            (table, key): json.dumps(row)
            for table, rows in named.items()
            for key, row in rows.items()
        }
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(_SCHEMA)
            values = ((*name, body) for name, body in self._start.items())
            connection.executemany("INSERT INTO rows VALUES (?, ?, ?)", values)
            connection.commit()
            self._image = connection.serialize()
        self._max_sessions = max_sessions
        self.sessions: dict[str, Database] = {}

    def open(self, session: str) -> Database:
        """The session's copy, made on first use. Raises Rejected if there is no room."""
        if session not in self.sessions:
            # Dropping an old copy would undo that session's writes with no sign of it.
            if len(self.sessions) >= self._max_sessions:
                raise Rejected(
                    f"The server holds its limit of {self._max_sessions} sessions: "
                    "end one with DELETE /sessions/NAME"
                )
            self.sessions[session] = Database(self._image)
        return self.sessions[session]

    def changes(self, session: str) -> list[Change]:
        """Each row of the session's copy that differs from the starting data."""
        if session not in self.sessions:
            return []
        rows = self.sessions[session].connection.execute("SELECT kind, key, body FROM rows")
        return [
            Change(table, key, json.loads(body))
            for table, key, body in rows
            if body != self._start[table, key]
        ]

    def end(self, session: str) -> None:
        if database := self.sessions.pop(session, None):
            database.connection.close()
