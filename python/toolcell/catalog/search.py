"""Ranked search over names, descriptions and parameters, with SQLite's FTS5."""

import threading
import weakref
from collections.abc import Sequence
from itertools import islice

from toolcell.catalog.names import fold, words
from toolcell.catalog.schemas import table
from toolcell.catalog.tool import Offer, Tool

_FILLER = "a an and are by do for from how i in is me my of on or that the to tool tools what with"
_STOP_WORDS = frozenset(_FILLER.split())


def _row(offer: Offer) -> tuple[str, str, str, str]:
    if isinstance(offer, Tool):
        # Straight from the schema: reading every tool's types would cost far more.
        names = islice(table(offer.spec.input_schema, "properties"), 40)
        parameters = [name[:60] for name in names if name not in offer.rule.bind_arguments]
    else:
        parameters = [parameter.wire for parameter in offer.parameters.listed]
    texts = (offer.name, offer.server, offer.description[:1000], " ".join(parameters))
    name, server, description, inputs = (" ".join(words(text)) for text in texts)
    return f"{name} {fold(offer.name)}", server, description, inputs


class SearchIndex:
    """An in-memory index. Safe to share between threads."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        import sqlite3

        self._offers = offers
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        with self._database:
            self._database.execute(
                "CREATE VIRTUAL TABLE offers USING fts5(name, server, description, parameters,"
                " content='', tokenize='porter unicode61 remove_diacritics 2')"
            )
            self._database.executemany(
                "INSERT INTO offers(rowid, name, server, description, parameters)"
                " VALUES (?, ?, ?, ?, ?)",
                ((number, *_row(offer)) for number, offer in enumerate(offers)),
            )

    def search(self, query: str, limit: int) -> list[Offer]:
        """The best matches first. Any word may match, and a longer one also as a prefix."""
        query = query[:500]
        asked = words(query)
        terms = [word for word in asked if word not in _STOP_WORDS] or asked
        if not terms:
            return []
        # A word holds only letters and digits, and is quoted besides, so none is FTS syntax.
        phrases = [f'"{term}"' for term in dict.fromkeys([*terms[:16], fold(query) or terms[0]])]
        phrases += [f"{phrase}*" for phrase in phrases if len(phrase) >= 5]
        with self._lock:
            rows = self._database.execute(
                "SELECT rowid FROM offers WHERE offers MATCH ?"
                " ORDER BY bm25(offers, 6, 3, 1, 0.5), rowid LIMIT ?",
                (" OR ".join(phrases), limit),
            ).fetchall()
        return [self._offers[number] for (number,) in rows]
