"""Hints for mistakes with a tool's rows, which give the script's own line as it should be."""

import re

from toolcell import replies
from toolcell.catalog import Catalog, Tool
from toolcell.catalog.names import python_name
from toolcell.catalog.reference import is_named_as_a_listing, page_items, paginate_call, row_fields
from toolcell.catalog.shapes import shape
from toolcell.catalog.types import ANY
from toolcell.runs.journal import Journal, JournalEntry

_MAX_LINE = 300
_NO_PARAMETER = re.compile(r"has no parameter '(\w{1,60})'(; did you mean)?")
_ASSIGNED_CALL = re.compile(r"(\w+) ?= ?([\w.]+\([^()]*\))")
# Not a text such as "<2026-01-01" or "a*": testing it with == would match nothing, in silence.
_LITERAL = r"""-?[\d.]+|True|False|'\w[\w .@:/-]*'|"\w[\w .@:/-]*\""""


def _tool_of(entry: JournalEntry, catalog: Catalog) -> Tool | None:
    called = entry.call and (entry.call.server, entry.call.tool)
    return next((tool for tool in catalog.tools if (tool.server, tool.name) == called), None)


def _line_of(entry: JournalEntry, code: str) -> str:
    """The script's line that made this call, or nothing if it is unknown or long."""
    lines = code.split("\n", entry.line or 0)
    line = lines[entry.line - 1].strip() if entry.line and entry.line <= len(lines) else ""
    return line if len(line) <= _MAX_LINE else ""


def _with_paginate(line: str, tool: Tool) -> str | None:
    call = rf"\b((?:\w+\.){{0,2}}{re.escape(python_name(tool.name))})\(\s*(\)?)"
    if line.count("(") != line.count(")") or len(re.findall(call, line)) != 1:
        return None
    return re.sub(call, lambda found: f"paginate({found[1]}{found[2] or ', '}", line)


def _rows_key(value: bytes) -> str | None:
    """The key of an object's only list, if it is spelled like a field's name."""
    if not value.lstrip().startswith(b"{"):
        return None
    try:
        lists = replies.lists_of(replies.members(value), extras=False)
    except replies.UNREADABLE:
        return None
    key = next(iter(lists)) if len(lists) == 1 else ""
    return key if key.isidentifier() and f"{key}: [" in shape(value) else None


def page_as_list(entry: JournalEntry, journal: Journal, catalog: Catalog) -> str | None:
    """How to get at the rows, if this result is an object around one list of them."""
    if entry.paged or not entry.call or not (key := _rows_key(entry.value)):
        return None
    if f'"{key}"]' in journal.code or f"'{key}']" in journal.code:
        return None  # The script knows where the rows are, so its mistake is another.
    name, tool = f"{entry.call.server}.{entry.call.tool}", _tool_of(entry, catalog)
    if tool is None or not tool.controls.any or tool.rule.access == "write":
        return f'{name} gives a dict, not a list. Its rows are in result["{key}"].'
    fix = _with_paginate(_line_of(entry, journal.code), tool) or f"rows = {paginate_call(tool)}"
    return f"{name} gives one page as a dict, not a list. For all rows, write: {fix}"


def _place_in_row(key: str, tool: Tool) -> str | None:
    """Such as `row['city']`, or `row['address']['city']` if just one inner object has the key."""
    fields = row_fields(tool)
    if any(field.name == key for field in fields):
        return f"row[{key!r}]"
    around = [f.name for f in fields if any(inner.name == key for inner in f.type.fields)]
    return f"row[{around[0]!r}][{key!r}]" if len(around) == 1 and around[0].isidentifier() else None


def _with_filter(line: str, key: str, place: str) -> str | None:
    """`line`, with the keyword `key` turned into a test of `place` in each row.

    Only a line that assigns one plain call is rewritten, and only for a literal value.
    """
    assigned = _ASSIGNED_CALL.fullmatch(line)
    keyword = re.search(rf"(?<=[(,]) ?{key} ?= ?({_LITERAL})(?:, ?|(?=\)))", line)
    if not assigned or not keyword:
        return None
    call = line[assigned.start(2) : keyword.start()] + " " + line[keyword.end() :]
    call = re.sub(r",? \)$", ")", call).replace("( ", "(", 1)
    return f"{assigned[1]} = [row for row in {call} if {place} == {keyword[1]}]"


def key_as_parameter(entry: JournalEntry, journal: Journal, catalog: Catalog) -> str | None:
    """How to filter the rows, if a call that lists them was given a keyword that it lacks."""
    unknown, tool = _NO_PARAMETER.search(entry.message), _tool_of(entry, catalog)
    if not unknown or not tool or entry.sent or tool.rule.access == "write":
        return None
    key, is_paged = unknown[1], page_items(tool) is not None
    if place := _place_in_row(key, tool):
        advice = f"{key} is a key of its rows. To filter by it"
    elif tool.returns == ANY and (is_paged or is_named_as_a_listing(tool)) and not unknown[2]:
        advice, place = f"If {key} is a key of its rows, then to filter by it", f"row[{key!r}]"
    else:
        return None
    # Not by the call's line: `paginate` makes its call where the rows are first used.
    name = python_name(tool.name)
    lines = [each.strip() for each in journal.code.split("\n") if name in each and key in each]
    line = lines[0] if len(lines) == 1 and len(lines[0]) <= _MAX_LINE else ""
    if is_paged and "paginate(" not in line:
        line = _with_paginate(line, tool) or ""
    rows = paginate_call(tool) if is_paged else tool.called_with("...")
    fix = _with_filter(line, key, place) or f"[row for row in {rows} if {place} == ...]"
    return f"{advice}, write: {fix}"
