"""Ranked search over names, descriptions and parameters, with SQLite's FTS5."""

import threading
import weakref
from collections.abc import Sequence
from itertools import islice

from toolcell.catalog.names import fold, words
from toolcell.catalog.schemas import object_at
from toolcell.catalog.tool import Tool, ToolOrSkill

_FILLER = "a an and are by do for from how i in is me my of on or that the to tool tools what with"
_STOP_WORDS = frozenset(_FILLER.split())


def _row(tool: ToolOrSkill) -> tuple[str, str, str, str]:
    if isinstance(tool, Tool):
        # Straight from the schema: reading every tool's types would cost far more.
        names = islice(object_at(tool.spec.input_schema, "properties"), 40)
        parameters = [name[:60] for name in names if name not in tool.rule.bind_arguments]
    else:
        parameters = [parameter.wire for parameter in tool.parameters.listed]
    texts = (tool.name, tool.server, tool.description[:1000], " ".join(parameters))
    name, server, description, inputs = (" ".join(words(text)) for text in texts)
    return f"{name} {fold(tool.name)}", server, description, inputs


class SearchIndex:
    """An in-memory index. Safe to share between threads."""

    def __init__(self, tools: Sequence[ToolOrSkill], policy: object = None) -> None:
        import sqlite3

        self._tools = tools
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        with self._database:
            self._database.execute(
                "CREATE VIRTUAL TABLE tools USING fts5(name, server, description, parameters,"
                " content='', tokenize='porter unicode61 remove_diacritics 2')"
            )
            self._database.executemany(
                "INSERT INTO tools(rowid, name, server, description, parameters)"
                " VALUES (?, ?, ?, ?, ?)",
                ((number, *_row(tool)) for number, tool in enumerate(tools)),
            )

    def search(self, query: str, limit: int) -> list[ToolOrSkill]:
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
                "SELECT rowid FROM tools WHERE tools MATCH ?"
                " ORDER BY bm25(tools, 6, 3, 1, 0.5), rowid LIMIT ?",
                (" OR ".join(phrases), limit),
            ).fetchall()
        return [self._tools[number] for (number,) in rows]
