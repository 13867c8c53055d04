"""A run's limits on calls, data, output and time, which the host enforces."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from toolcell.catalog import Tool
from toolcell.catalog.paging import ResultInfo
from toolcell.catalog.paging_parameters import split_query
from toolcell.contract import Call, Error
from toolcell.engines.base import Stream
from toolcell.limits import Limits, show_limit
from toolcell.runs.journal import Journal, JournalEntry, UnreadPage
from toolcell.runs.run import RunEnded

# Stored beside the counters of `max_calls`, under names that no policy can contain.
WRITES = "\0writes"
_BUILTIN_CALLS = "\0helpers"
_MIN_BUILTIN_CALLS = 100

_ADVICE = {
    "memory": "Ask for fewer rows or fields, or go through them a page at a time.",
    "fuel": "Look for a loop that never ends. The clock moves only on sleeps and tool results.",
    "timeout": "Do less in one run, or overlap the calls with asyncio.gather.",
    "output": "Print a summary, not the data.",
    "tool_calls": "Use a tool that takes many items at once, or larger pages.",
    "writes": "Split the work into several runs, leaving out the writes already made.",
    "rows": "Filter in the tool's arguments.",
    "tool_result": "Ask for fewer rows or fields, or use paginate.",
    "tool_bytes": "Ask for fewer rows or fields.",
}


def over_limit(key: str, limits: Limits, line: int | None = None) -> Error:
    """The error for reaching a key of `[limits]`, or `stack`."""
    if key == "stack":
        return Error("limit", "The script recursed too deeply.", line, key, "Use a loop.")
    message = f"The run reached its {key} limit of {show_limit(key, getattr(limits, key))}."
    return Error("limit", message, line, key, _ADVICE[key])


class Budget:
    """Counts calls and results in the journal, so over all attempts. Methods raise RunEnded."""

    def __init__(self, journal: Journal, limits: Limits) -> None:
        self._journal = journal
        self._limits = limits

    def count_call(self, line: int | None) -> None:
        if self._journal.usage.tool_calls >= self._limits.tool_calls:
            raise RunEnded(over_limit("tool_calls", self._limits, line))
        self._journal.usage.tool_calls += 1

    def count_builtin_call(self, line: int | None) -> None:
        counts = self._journal.counts
        counts[_BUILTIN_CALLS] = counts.get(_BUILTIN_CALLS, 0) + 1
        if counts[_BUILTIN_CALLS] > max(self._limits.tool_calls, _MIN_BUILTIN_CALLS):
            raise RunEnded(over_limit("tool_calls", self._limits, line))

    def reserve(self, entry: JournalEntry, call: Call, tool: Tool) -> None:
        """Count a call that is allowed, planned or waiting, so that concurrent calls see it."""
        counts = self._journal.counts
        entry.counters = tool.rule.counters
        if call.access == "write":
            if counts.get(WRITES, 0) >= self._limits.writes:
                entry.counters, call.status, call.reason = (), "denied", "limits.writes"
                raise RunEnded(over_limit("writes", self._limits, entry.line))
            entry.counters += (WRITES,)
        for label in entry.counters:
            counts[label] = counts.get(label, 0) + 1

    def release(self, entry: JournalEntry) -> None:
        """Undo `reserve`, for a call that is denied or is about to be decided again."""
        for label in entry.counters:
            self._journal.counts[label] -= 1
        entry.counters = ()

    def count_bytes(self, call: Call, size: int) -> None:
        usage, limits = self._journal.usage, self._limits
        if size > limits.tool_result:
            raise RunEnded(over_limit("tool_result", limits, call.line))
        call.bytes = size
        usage.bytes_read += size
        if usage.bytes_read > limits.tool_bytes:
            raise RunEnded(over_limit("tool_bytes", limits, call.line))

    def count_rows(self, call: Call, rows: int, *, page: bool) -> None:
        usage = self._journal.usage
        call.rows, call.page = rows, page
        usage.rows_read += rows
        usage.pages_read += page
        if usage.rows_read > self._limits.rows:
            raise RunEnded(over_limit("rows", self._limits, call.line))

    def note_paging(self, call: Call, arguments: Mapping[str, Any], found: ResultInfo) -> None:
        """Mark this call's page as read, and the page that follows it as unread."""
        unread = self._journal.unread
        if not (unread or found.more):
            return
        query, position = split_query(arguments)
        read: dict[str, int] = {}
        for index, page in enumerate(unread):
            if page.can_page:
                is_next = all(arguments.get(key) == value for key, value in page.following.items())
            else:
                is_next = page.following == query
            if is_next and (page.server, page.tool) == (call.server, call.tool):
                read = unread.pop(index).read
                break
        read = read | {position: max(found.rows, read.get(position, 0))}
        if found.following is None:
            page = UnreadPage(call.server, call.tool, query, can_page=False, read=read)
        else:
            # A cursor belongs to one query, but every query has a page 2.
            is_number = all(type(value) is int for value in found.following.values())
            filters = {k: v for k, v in query.items() if is_number and type(v) is not bool}
            page = UnreadPage(call.server, call.tool, filters | found.following)
        is_all_read = found.total and sum(read.values()) >= found.total
        if found.more and not is_all_read and page not in unread:
            unread.append(page)


class Output:
    """What a script printed. Stdout, stderr and the result share one limit."""

    def __init__(self, limit: int) -> None:
        self._parts: dict[Stream, list[str]] = {"stdout": [], "stderr": []}
        self.room = limit
        self.truncated = False

    def write(self, stream: Stream, text: str) -> bool:
        """Keep what fits, and say whether all of it did."""
        if self.truncated:
            return False
        data = text[: self.room + 1].encode("utf-8", "replace")
        if len(data) > self.room:
            data, self.truncated = data[: self.room], True
        if kept := data.decode("utf-8", "ignore"):
            self._parts[stream].append(kept)
            self.room -= len(kept.encode()) if self.truncated else len(data)
        return not self.truncated

    def reserve(self, size: int) -> bool:
        """Count something that is kept whole or not at all."""
        if size > self.room:
            self.truncated = True
        else:
            self.room -= size
        return not self.truncated

    def text(self, stream: Stream) -> str:
        return "".join(self._parts[stream])


class Deadline:
    """The timeout spans all of a run's attempts. Each replay has a full timeout of its own."""

    def __init__(self, timeout: float, spent: float, expire: Callable[[], None]) -> None:
        self._timeout, self._spent = timeout, spent
        self._expire: Callable[[], None] | None = expire
        self._live_since: float | None = None
        self._timer = asyncio.get_running_loop().call_later(timeout, expire)

    def end_replay(self) -> None:
        if self._live_since is None and self._expire:
            self._live_since = time.monotonic()
            if self._spent:
                self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(self.left, self._expire)

    @property
    def elapsed(self) -> float:
        live = 0.0 if self._live_since is None else time.monotonic() - self._live_since
        return self._spent + live

    @property
    def left(self) -> float:
        return max(self._timeout - self.elapsed, 0)

    def cancel(self) -> None:
        self._timer.cancel()
        self._expire = None
