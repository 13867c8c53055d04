"""Counts a result's rows, and finds the call that reads its next page."""

import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw, Struct

from toolcell.catalog import pages
from toolcell.catalog.names import fold, plain, quoted
from toolcell.catalog.pages import Control, Members, whole_number
from toolcell.catalog.tool import Tool

_NAMES = ("items_key", "next_key", "more_key", "cursor_param", "page_param", "offset_param")
_BEFORE = "_page_before"
_OPTIONS = frozenset({*_NAMES, "max_pages", _BEFORE})
_AFTER_AN_ID = ("startingafter", "afterid", "startafter", "after")


class PagingError(Exception):
    """`paginate` cannot tell where the items or the next page are."""


class Survey(Struct, frozen=True):
    """What one result holds."""

    rows: int = 0
    is_page: bool = False
    following: dict[str, Any] | None = None
    """The paging arguments that read the next page, where the result says that there is one."""
    more: bool = False
    """Whether it says so, even if no parameter of the tool leads there."""


class _Before(Struct, frozen=True, array_like=True):
    """What `paginate` remembers of the page before. It travels through the guest."""

    rows: int = 0
    checksum: int = 0
    first: int = 1


class _Step(Struct, frozen=True):
    """`more` is None where the page does not say."""

    more: bool | None
    following: dict[str, Any] | None = None
    counted: bool = False
    first: int = 1


_NOTHING = Survey()
_END = _Step(False)


class _Turn:
    """The decision about one page."""

    def __init__(
        self,
        tool: Tool,
        arguments: Mapping[str, Any],
        facts: dict[str, Any],
        items: Raw | bytes,
        rows: int,
        options: Mapping[str, Any],
    ) -> None:
        self.controls = controls = tool.controls
        self.arguments, self.facts, self.items, self.rows = arguments, facts, items, rows
        self.before: _Before | None = options.get(_BEFORE)
        self.cursor, self.page, self.offset = controls.cursor, controls.page, controls.offset
        if options and any(name in options for name in _NAMES[3:]):
            self.cursor, self.page, self.offset = (
                _control(tool, options[name]) if name in options else None for name in _NAMES[3:]
            )
        self.more = _flag(facts.get("more"))
        if self.more is None and isinstance(facts.get("last"), bool):
            self.more = not facts["last"]

    def step(self) -> _Step:
        if self.more is False:
            return _END
        step = self._by_token() or self._by_count()
        if step is None and self.more and self.cursor:
            step = self._by_last_id(self.cursor)
        return step or _Step(self.more)

    def _by_token(self) -> _Step | None:
        facts = self.facts
        for fact, control in (
            ("cursor", self.cursor or self.page or self.offset),
            ("next_page", self.page or self.cursor),
            ("next_offset", self.offset or self.cursor),
            ("echo", self.cursor),
            ("link", self.cursor or self.page or self.offset),
        ):
            value = facts.get(fact)
            if not value:
                continue
            if value is True:
                self.more = True
            elif fact in ("link", "next_page") and isinstance(value, str) and "?" in value:
                if following := self._from_link(value):
                    return _Step(True, following)
                self.more = self.more or bool(self.cursor or self.page or self.offset) or None
            elif control is None:
                self.more = True if fact not in ("echo", "link") else self.more
            elif fact != "echo" or value != control.read(self.arguments):
                return _Step(True, control.set(self.arguments, value))
        # An empty `next_...` ends the list, unless the caller is paging in another way.
        ends = {"next_page", "next_offset", "link"} & facts.keys()
        if "cursor" in facts and not self._counting():
            ends.add("cursor")
        return _END if not self.more and any(not facts[fact] for fact in ends) else None

    def _counting(self) -> bool:
        return any(c and c.read(self.arguments) is not None for c in (self.page, self.offset))

    def _from_link(self, link: str) -> dict[str, Any] | None:
        """A link is never fetched: it only tells the value of a paging parameter."""
        pairs = parse_qsl(link.partition("?")[2].partition("#")[0])
        query = {fold(key): value for key, value in pairs[:100]}
        for control in (self.cursor, self.page, self.offset):
            if control and (value := query.get(fold(control.path[-1]))):
                return control.set(self.arguments, value)
        return None

    def _by_last_id(self, control: Control) -> _Step | None:
        if not self.rows or fold(control.path[-1]) not in _AFTER_AN_ID:
            return None
        value = self.facts.get("last_id")
        if value is None and pages.is_object(last := pages.elements(self.items)[-1]):
            value = msgspec.json.decode(pages.members(last).get("id", b"null"))
        return None if value is None else _Step(True, control.set(self.arguments, value))

    def _by_count(self) -> _Step | None:
        by_offset = self.offset and (not self.page or self.offset.read(self.arguments) is not None)
        control = self.offset if by_offset else self.page
        total = whole_number(self.facts.get("total"))
        if total is not None and total <= self.rows and self._counting():
            total = None  # it may count this page alone
        if control is None:
            return None
        if not self.rows:
            return _Step(self.more or False)
        at, more, first = whole_number(control.read(self.arguments)), self.more, 1
        if by_offset:
            position = (at or 0) + self.rows
            if more is None and total is not None and total != self.rows:
                more = position < total
        else:
            if at is None:
                at = whole_number(self.facts.get("page"))
            first = 0 if at == 0 else self.before.first if self.before else control.first
            position = (first if at is None else at) + 1
            if more is None:
                more = self._pages_remain(position - first - 1, total)
        if more is False:
            return _END
        return _Step(more, control.set(self.arguments, position), counted=True, first=first)

    def _pages_remain(self, earlier: int, total: int | None) -> bool | None:
        if (count := whole_number(self.facts.get("pages"))) is not None:
            return earlier + 1 < count
        if total is None or total == self.rows:
            return None
        if earlier * max(self.rows, self.before.rows if self.before else 0) + self.rows >= total:
            return False
        # A server may give less than the size asked for, so a size never proves the end.
        asked = self.controls.size.read(self.arguments) if self.controls.size else None
        size = whole_number(self.facts.get("size")) or whole_number(asked)
        return True if not earlier or (size and earlier * size + self.rows < total) else None


def _flag(value: object) -> bool | None:
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return bool(value) if value in (0, 1) else None


def _control(tool: Tool, name: str) -> Control:
    wire = tool.parameters.wires.get(name)
    path = (wire,) if wire else tuple(name.split(".", 1))
    known = (control for control in tool.controls.named.values() if control.path == path)
    if path[0] not in tool.parameters.wires and not tool.parameters.open:
        raise PagingError(f"paginate: no parameter {quoted(name)} in {tool.signature}")
    return next(known, Control(path))


def survey(tool: Tool, arguments: Mapping[str, Any], result: bytes) -> Survey:
    """Count a result's rows and see whether it is a page. Never raises for a result."""
    opening = result[:1] if not result[:1].isspace() else result.lstrip()[:1]
    try:
        if opening == b"[":
            return Survey(pages.count(result), tool.controls.any)
        if opening != b"{" or (b"[" not in result and not tool.controls.any):
            return _NOTHING
        top = pages.members(result)
        levels = pages.unwrap(top) if tool.controls.any else [top]
        items, rows = _longest(levels[-1])
        direct = rows if len(levels) == 1 else max(rows, _longest(top)[1])
        facts = pages.read_facts(levels)
        if not facts:
            return Survey(direct, tool.controls.any and bool(pages.lists_of(levels[-1])))
        step = _Turn(tool, arguments, facts, items, rows, {}).step()
        following = step.following if step.more else None
        return Survey(direct, tool.controls.any or bool(step.more), following, bool(step.more))
    except pages.UNREADABLE:
        # No list has more items than this, so a result cannot hide from the limit on rows.
        return Survey(result.count(b",") + 1)


def _longest(level: Members) -> tuple[Raw | bytes, int]:
    items: Raw | bytes = b"[]"
    rows = 0
    for raw in level.values():
        if len(raw) > 2 * rows + 2 and pages.is_list(raw) and (found := pages.count(raw)) > rows:
            items, rows = raw, found
    return items, rows


def split_options(tool: Tool, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Part `paginate`'s own keywords from the tool's. The tool's parameter wins a shared name."""
    ours = (kwargs.keys() & _OPTIONS) - tool.parameters.wires.keys()
    return (
        {key: value for key, value in kwargs.items() if key not in ours},
        {key: value for key, value in kwargs.items() if key in ours and value is not None},
    )


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(options)
    for name in _NAMES:
        if name in options and not (isinstance(options[name], str) and len(options[name]) <= 256):
            raise PagingError(f"paginate: {name} must be a name, or names joined by dots")
    if "max_pages" in options and (type(most := options["max_pages"]) is not int or most < 1):
        raise PagingError("paginate: max_pages must be a whole number from 1")
    if _BEFORE in options:
        checked[_BEFORE] = msgspec.convert(options[_BEFORE], _Before)
    return checked


def _at(top: Members, path: str) -> Raw | None:
    if path in top:
        return top[path]
    found = None
    for step in path.split(".")[:8]:
        if found is not None:
            top = pages.members(found) if pages.is_object(found) else {}
        if (found := top.get(step)) is None:
            break
    return found


def _items(tool: Tool, level: Members, facts: Mapping[str, Any]) -> Raw | bytes:
    lists = pages.lists_of(level, asides=False) or pages.lists_of(level)
    if len(lists) > 1:
        known = sorted(lists.keys() & pages.ITEM_KEYS.keys(), key=pages.ITEM_KEYS.__getitem__)
        keys = known[:1] or [key for key in lists if fold(key).rstrip("s") in fold(tool.name)]
        if len(keys) != 1:
            choices = " or ".join(map(quoted, [*lists][:5]))
            raise PagingError(f"paginate: the result has several lists; pass items_key={choices}")
        return lists[keys[0]]
    if lists:
        return next(iter(lists.values()))
    # Some servers leave an empty list out, or send null for it.
    if (facts and tool.controls.any) or all(raw == Raw(b"null") for raw in level.values()):
        return b"[]"
    raise PagingError(f"paginate: {tool.call_name} returned no list; call it directly")


def _open(tool: Tool, result: bytes, options: Mapping[str, Any]) -> tuple[Raw | bytes, Any]:
    """A page's items, and what it says about paging."""
    result = result.strip()
    if result.startswith(b"[") or result == b"null":
        return (b"[]" if result == b"null" else result), {}
    if not result.startswith(b"{"):
        raise PagingError(f"paginate: {tool.call_name} returned no list; call it directly")
    levels = pages.unwrap(top := pages.members(result))
    path = options.get("items_key", "")
    if (parent := _at(top, path.rpartition(".")[0])) is not None and pages.is_object(parent):
        levels = [top, pages.members(parent)]
    facts = pages.read_facts(levels)
    for option, fact in (("next_key", "cursor"), ("more_key", "more")):
        if option in options:
            raw = _at(top, options[option])
            # A last page may leave its cursor out, but then nothing else says that there is more.
            expected = fact == "more" or facts.get("more") or facts.get("cursor")
            if raw is None and _BEFORE not in options and expected:
                raise PagingError(f"paginate: the result has no key {quoted(options[option])}")
            if fact == "cursor":
                facts = {"more": facts.get("more")}
            value = None if raw is None else msgspec.json.decode(raw)
            facts[fact] = value if fact == "cursor" else _flag(value) or False
    if not path:
        return _items(tool, levels[-1], facts), facts
    items = _at(top, path)
    if items == Raw(b"null") or (items is None and _BEFORE in options):
        return b"[]", facts
    if items is None or not pages.is_list(items):
        raise PagingError(f"paginate: the result has no list at {quoted(path)}")
    return items, facts


def turn_page(
    tool: Tool, arguments: Mapping[str, Any], result: bytes, options: Mapping[str, Any]
) -> bytes:
    """JSON: a page's items, byte for byte, and the next call's keywords or null.

    Raises PagingError rather than end early where a page says that there is more.
    """
    try:
        checked = _checked(options)
        items, facts = _open(tool, result, checked)
        turn = _Turn(tool, arguments, facts, items, pages.count(items), checked)
        step = turn.step()
        keywords = None if options.get("max_pages") == 1 else _next(tool, turn, step, options)
        return b"".join((b"[", items, b",", msgspec.json.encode(keywords), b"]"))
    except pages.UNREADABLE as error:
        raise PagingError(f"paginate: cannot read this page: {plain(str(error), 100)}") from None


def _next(tool: Tool, turn: _Turn, step: _Step, options: Mapping[str, Any]) -> Any:
    before = turn.before
    checksum = zlib.crc32(memoryview(turn.items)) if step.counted else 0
    if step.counted and step.more is None and before:
        if before.checksum == checksum:
            raise PagingError(f"paginate: {tool.call_name} gave the same page twice")
        if turn.rows < before.rows:
            return None
    if step.following is None:
        if step.more:
            raise PagingError(
                f"paginate: {tool.call_name} says that there is more, but not how to get it;"
                " pass next_key= and cursor_param=, or page_param=, or offset_param="
            )
        return None
    if all(turn.arguments.get(key) == value for key, value in step.following.items()):
        raise PagingError(f"paginate: {tool.call_name} gave the same cursor twice")
    own = {key: value for key, value in turn.arguments.items() if key not in tool.parameters.bound}
    keywords = {**own, **step.following, **options}
    if "max_pages" in options:
        keywords["max_pages"] -= 1
    if step.counted:
        keywords[_BEFORE] = _Before(turn.rows, checksum, step.first)
    elif options:
        keywords[_BEFORE] = _Before()
    return keywords
