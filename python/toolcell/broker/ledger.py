"""Counts a run's calls and results against its limits."""

from collections.abc import Mapping
from typing import Any

from toolcell.broker.errand import Ended
from toolcell.broker.journal import Entry, Journal, Unread
from toolcell.catalog import Tool
from toolcell.contract import Call, Error
from toolcell.limits import Limits, show_limit

# Among the counters that `max_calls` uses, under names that no policy can spell.
_WRITES = "\0writes"
_HELPERS = "\0helpers"
_LEAST_HELPERS = 100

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


class Ledger:
    """The sums live in the journal, so they span every attempt. Methods raise Ended."""

    def __init__(self, journal: Journal, limits: Limits) -> None:
        self._journal = journal
        self._limits = limits

    def count_call(self, line: int | None) -> None:
        if self._journal.usage.tool_calls >= self._limits.tool_calls:
            raise Ended(over_limit("tool_calls", self._limits, line))
        self._journal.usage.tool_calls += 1

    def count_helper(self, line: int | None) -> None:
        counts = self._journal.counts
        counts[_HELPERS] = counts.get(_HELPERS, 0) + 1
        if counts[_HELPERS] > max(self._limits.tool_calls, _LEAST_HELPERS):
            raise Ended(over_limit("tool_calls", self._limits, line))

    def reserve(self, entry: Entry, call: Call, tool: Tool) -> None:
        """Count a call that is allowed, planned or waiting, so that its siblings see it."""
        counts = self._journal.counts
        entry.counters = tool.rule.counters
        if call.access == "write":
            if counts.get(_WRITES, 0) >= self._limits.writes:
                entry.counters, call.status, call.reason = (), "denied", "limits.writes"
                raise Ended(over_limit("writes", self._limits, entry.line))
            entry.counters += (_WRITES,)
        for label in entry.counters:
            counts[label] = counts.get(label, 0) + 1

    def release(self, entry: Entry) -> None:
        """Take back `reserve`, for a call that is about to be decided again."""
        for label in entry.counters:
            self._journal.counts[label] -= 1
        entry.counters = ()

    def count_bytes(self, call: Call, size: int) -> None:
        usage, limits = self._journal.usage, self._limits
        if size > limits.tool_result:
            raise Ended(over_limit("tool_result", limits, call.line))
        call.bytes = size
        usage.bytes_read += size
        if usage.bytes_read > limits.tool_bytes:
            raise Ended(over_limit("tool_bytes", limits, call.line))

    def count_rows(self, call: Call, rows: int, *, page: bool) -> None:
        usage = self._journal.usage
        call.rows, call.page = rows, page
        usage.rows_read += rows
        usage.pages_read += page
        if usage.rows_read > self._limits.rows:
            raise Ended(over_limit("rows", self._limits, call.line))

    def note_paging(
        self, call: Call, arguments: Mapping[str, Any], following: dict[str, Any] | None
    ) -> None:
        """Close the cursor that this call read, and open the one that it gave."""
        unread = self._journal.unread
        for index, page in enumerate(unread):
            if (page.server, page.tool) == (call.server, call.tool) and all(
                name in arguments and arguments[name] == value
                for name, value in page.following.items()
            ):
                del unread[index]
                break
        if following is not None:
            page = Unread(call.server, call.tool, following)
            if page not in unread:
                unread.append(page)
