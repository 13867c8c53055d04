"""Counts a result's rows, and finds the call that reads its next page."""

import re
import zlib
from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
from msgspec import Raw, Struct

from toolcell import replies
from toolcell.catalog.names import fold, plain, quoted
from toolcell.catalog.paging_parameters import PagingParameter
from toolcell.catalog.tool import Tool
from toolcell.replies import Members, whole_number

# The options of `paginate` that name a key of the result, then those that name a parameter.
_NAMES = ("items_key", "next_key", "more_key", "cursor_param", "page_param", "offset_param")
_PREVIOUS = "_page_before"
_OPTIONS = frozenset({*_NAMES, "max_pages", _PREVIOUS})
_AFTER_AN_ID = ("startingafter", "afterid", "startafter")
_ID_KEYS = ("id", "_id", "Id", "ID", "uuid")
# In a parameter's description.
_SAYS_CURSOR = re.compile(r"(?i)cursor|token")
_SAYS_NUMBER = re.compile(r"(?i)\b(?:number|numeric|integer|index|skip|0)\b")

# What is sent to a parameter that may want a cursor instead, so that the tool may refuse it.
_Guess = Literal["", "count", "id"]


class PagingError(Exception):
    """`paginate` cannot tell where the items or the next page are."""


class WrongGuess(PagingError):
    """The tool ignored what `paginate` guessed, and gave its first page again."""


class ResultInfo(Struct, frozen=True):
    """How many rows a result has, and whether more pages follow."""

    rows: int = 0
    is_page: bool = False
    following: dict[str, Any] | None = None
    """The paging arguments that read the next page, where the result says that there is one."""
    more: bool = False
    """Whether the result shows that there is more, even if the tool has no way to ask for it."""
    total: int | None = None
    """The rows in all, where nothing else showed that there is more."""


class _PreviousPage(Struct, frozen=True, array_like=True):
    """What `paginate` remembers of the previous page. The guest passes it back, untrusted."""

    rows: int = 0
    checksum: int = 0
    first: int = 1
    guess: _Guess = ""


class _NextPage(Struct, frozen=True):
    """Whether there is a next page (None if unknown), and the arguments that read it."""

    more: bool | None
    following: dict[str, Any] | None = None
    counted: bool = False
    first: int = 1
    guess: _Guess = ""


_END = _NextPage(False)


class _Page:
    """One page of a result. `step` finds the next by cursor, link, count or last id."""

    def __init__(
        self,
        tool: Tool,
        arguments: Mapping[str, Any],
        metadata: dict[str, Any],
        items: Raw | bytes,
        rows: int,
        options: Mapping[str, Any],
        *,
        is_bare: bool,
    ) -> None:
        self.controls = controls = tool.controls
        self.is_write = tool.rule.access == "write"
        self.is_bare = is_bare
        """The result is the list itself."""
        self.arguments, self.metadata, self.items, self.rows = arguments, metadata, items, rows
        self.previous: _PreviousPage | None = options.get(_PREVIOUS)
        self.cursor, self.page, self.offset = controls.cursor, controls.page, controls.offset
        if options and any(name in options for name in _NAMES[3:]):
            self.cursor, self.page, self.offset = (
                _parameter(tool, options[name]) if name in options else None for name in _NAMES[3:]
            )
        self.more = _flag(metadata.get("more"))
        if self.more is None and isinstance(metadata.get("last"), bool):
            self.more = not metadata["last"]

    def step(self) -> _NextPage:
        if self.more is False:
            return _END
        step = self._by_token() or self._by_count()
        if step is None and self.cursor:
            step = self._by_last_id(self.cursor)
        return step if step and not (step.guess and self.is_write) else _NextPage(self.more)

    def _by_token(self) -> _NextPage | None:
        metadata = self.metadata
        for role, control in (
            ("cursor", self.cursor or self.page or self.offset),
            ("next_page", self.page or self.cursor),
            ("next_offset", self.offset or self.cursor),
            ("echo", self.cursor),
            ("link", self.cursor or self.page or self.offset),
            ("offset", self.offset),
        ):
            value = metadata.get(role)
            if not value or (role == "offset" and not _is_cursor(value)):
                continue
            if value is True:
                self.more = True
            elif role in ("link", "next_page") and isinstance(value, str) and "?" in value:
                if following := self._from_link(value):
                    return _NextPage(True, following)
                self.more = self.more or bool(self.cursor or self.page or self.offset) or None
            elif control is None:
                self.more = True if role not in ("echo", "link") else self.more
            elif role not in ("echo", "offset") or value != control.read(self.arguments):
                return _NextPage(True, control.set(self.arguments, value))
        # An empty `next_...` ends the list, unless the caller is paging in another way.
        ends = {"next_page", "next_offset", "link"} & metadata.keys()
        if "cursor" in metadata and not self._uses_page_or_offset():
            ends.add("cursor")
        return _END if not self.more and any(not metadata[role] for role in ends) else None

    def _uses_page_or_offset(self) -> bool:
        return any(c and c.read(self.arguments) is not None for c in (self.page, self.offset))

    def _from_link(self, link: str) -> dict[str, Any] | None:
        """A link is never fetched: it only tells the value of a paging parameter."""
        pairs = parse_qsl(link.partition("?")[2].partition("#")[0])
        query = {fold(key): value for key, value in pairs[:100]}
        for control in (self.cursor, self.page, self.offset):
            if control and (value := query.get(fold(control.path[-1]))):
                return control.set(self.arguments, value)
        return None

    def _by_last_id(self, control: PagingParameter) -> _NextPage | None:
        name = fold(control.path[-1])
        # `after` is as often a date or a cursor.
        is_id = (self.more or control.takes_id) if name == "after" else name in _AFTER_AN_ID
        if not self.rows or not is_id or (control.takes_date and not self.more):
            return None
        value = self.metadata.get("last_id")
        if value is None and replies.is_object(last := replies.elements(self.items)[-1]):
            item = replies.members(last)
            value = next((msgspec.json.decode(item[key]) for key in _ID_KEYS if key in item), None)
        if value is None:
            return None
        following = control.set(self.arguments, value)
        if self.more:
            return _NextPage(True, following)
        is_proven = self.previous and self.previous.rows
        return _NextPage(None, following, counted=True, guess="" if is_proven else "id")

    def _may_be_cursor(self, offset: PagingParameter) -> bool:
        """Whether nothing shows that this `offset` is a count."""
        return offset.takes_only_text and not (
            offset.read(self.arguments) is not None
            or self.is_bare
            or self.more
            or not self.metadata.keys().isdisjoint({"total", "count"})
            or whole_number(self.metadata.get("offset") or offset.default) is not None
            or _SAYS_NUMBER.search(offset.description)
        )

    def _by_count(self) -> _NextPage | None:
        by_offset = self.offset and (not self.page or self.offset.read(self.arguments) is not None)
        control = self.offset if by_offset else self.page
        total = whole_number(self.metadata.get("total"))
        if total is not None and total <= self.rows and self._uses_page_or_offset():
            total = None  # it may count this page alone
        if control is None:
            return None
        if not self.rows or _is_cursor(control.read(self.arguments)):
            return _NextPage(self.more or False)
        guess: _Guess = "count" if by_offset and self._may_be_cursor(control) else ""
        if guess and _SAYS_CURSOR.search(control.description):
            return _END
        at, more, first = whole_number(control.read(self.arguments)), self.more, 1
        if by_offset:
            position = (at or 0) + self.rows
            if more is None and total is not None and total != self.rows:
                more = position < total
        else:
            if at is None:
                at = whole_number(self.metadata.get("page"))
            first = 0 if at == 0 else self.previous.first if self.previous else control.first
            position = (first if at is None else at) + 1
            if more is None:
                more = self._pages_remain(position - first - 1, total)
        if more is False:
            return _END
        following = control.set(self.arguments, position)
        return _NextPage(more, following, counted=True, first=first, guess=guess)

    def _pages_remain(self, earlier: int, total: int | None) -> bool | None:
        if (count := whole_number(self.metadata.get("pages"))) is not None:
            return earlier + 1 < count
        if total is None or total == self.rows:
            return None
        if (
            earlier * max(self.rows, self.previous.rows if self.previous else 0) + self.rows
            >= total
        ):
            return False
        # A server may give less than the size asked for, so a size never proves the end.
        size = whole_number(self.metadata.get("size")) or self.controls.size_asked(self.arguments)
        return True if not earlier or (size and earlier * size + self.rows < total) else None


def _is_cursor(value: object) -> bool:
    return isinstance(value, str) and bool(value) and whole_number(value) is None


def _with_meta(metadata: dict[str, Any], meta: bytes) -> dict[str, Any]:
    said = replies.read_meta(meta)
    return said | {k: v for k, v in metadata.items() if v is not None or k not in said}


def _flag(value: object) -> bool | None:
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return bool(value) if value in (0, 1) else None


def _parameter(tool: Tool, name: str) -> PagingParameter:
    wire = tool.parameters.wires.get(name)
    path = (wire,) if wire else tuple(name.split(".", 1))
    known = (control for control in tool.controls.named.values() if control.path == path)
    if path[0] not in tool.parameters.wires and not tool.parameters.open:
        raise PagingError(f"paginate: no parameter {quoted(name)} in {tool.signature}")
    return next(known, PagingParameter(path))


def inspect_result(
    tool: Tool,
    arguments: Mapping[str, Any],
    result: bytes,
    meta: bytes = b"",
    *,
    wants_all: bool = False,
) -> ResultInfo:
    """Count a result's rows and see whether more follow. Never raises for a result.

    `meta` is the reply's `_meta`, and `wants_all` says that `paginate` made the call.
    """
    controls, opening = tool.controls, result[:1] if result[:1].strip() else result.lstrip()[:1]
    try:
        levels = replies.unwrap(replies.members(result)) if opening == b"{" else [{}]
        paged = levels if controls.any else levels[:1]
        is_bare, has_list = opening == b"[", opening == b"[" or bool(replies.lists_of(paged[-1]))
        items, said = replies.split_list(result) if is_bare else (b"", {})
        items, rows = (items, replies.count(items)) if is_bare else _longest_list(paged[-1])
        direct = rows if len(paged) == 1 else max(rows, _longest_list(paged[0])[1])
        has_rows = has_list or bool(replies.lists_of(levels[-1]))
        if not is_bare and (has_rows or controls.any):
            said = replies.read_metadata(levels)
        metadata = _with_meta(said, meta)
        page = _Page(tool, arguments, metadata, items, rows, {}, is_bare=is_bare)
        step, total = page.step(), None
        more = bool(step.more) or (not step.following and replies.is_cut(levels))
        if step.more is None and not more:
            if not any(c and c.read(arguments) for c in (page.cursor, page.page, page.offset)):
                total = replies.stated_total(levels, has_paging=controls.any or bool(controls.size))
            more = bool(total) or replies.is_cut(levels) or _may_have_more(page, step, wants_all)
        is_page = more or (controls.any and (has_list or bool(metadata)))
        if not more:
            return ResultInfo(direct, is_page)
        return ResultInfo(direct, is_page, step.following, more, total)
    except replies.UNREADABLE:
        # No list has more items than this, so a result cannot hide from the limit on rows.
        return ResultInfo(result.count(b",") + 1)


def _may_have_more(page: _Page, step: _NextPage, wants_all: bool) -> bool:
    """For a page that does not say whether there is a next one."""
    controls = page.controls
    if not controls.any and replies.tells_of_next_page(page.metadata):
        return True
    if not page.rows or whole_number(page.metadata.get("total")) is not None:
        return False
    size = controls.size_of(page.arguments)
    if wants_all:
        if step.following or size:
            return not step.following and page.rows == size
        # In an envelope, a last page may leave out the cursor that `after` takes.
        may_be_last = page.cursor and (not page.is_bare or page.cursor.read(page.arguments))
        return controls.by_row and not may_be_last
    # A script that chose the size may want no more than that.
    if not step.following or step.guess == "count":
        return False
    return controls.size_asked(page.arguments) is None and page.rows == size


def _longest_list(level: Members) -> tuple[Raw | bytes, int]:
    items: Raw | bytes = b"[]"
    rows = 0
    for raw in level.values():
        if (
            len(raw) > 2 * rows + 2
            and replies.is_list(raw)
            and (found := replies.count(raw)) > rows
        ):
            items, rows = raw, found
    return items, rows


def split_options(tool: Tool, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split keywords into the tool's and `paginate`'s. A name that both have is the tool's."""
    ours = (kwargs.keys() & _OPTIONS) - tool.parameters.wires.keys()
    return (
        {key: value for key, value in kwargs.items() if key not in ours},
        {key: value for key, value in kwargs.items() if key in ours and value is not None},
    )


def _checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(options)
    for name in _NAMES:
        if name in options and not (isinstance(options[name], str) and len(options[name]) <= 256):
            raise PagingError(f"paginate: {name} must be a name, or names joined by dots")
    if "max_pages" in options and (type(most := options["max_pages"]) is not int or most < 1):
        raise PagingError("paginate: max_pages must be a whole number from 1")
    if _PREVIOUS in options:
        checked[_PREVIOUS] = msgspec.convert(options[_PREVIOUS], _PreviousPage)
    return checked


def _value_at(top: Members, path: str) -> Raw | None:
    if path in top:
        return top[path]
    found = None
    for step in path.split(".")[:8]:
        if found is not None:
            top = replies.members(found) if replies.is_object(found) else {}
        if (found := top.get(step)) is None:
            break
    return found


def _items(tool: Tool, level: Members, metadata: Mapping[str, Any]) -> Raw | bytes:
    lists = replies.lists_of(level, extras=False) or replies.lists_of(level)
    if len(lists) > 1:
        known = sorted(lists.keys() & replies.ITEM_KEYS.keys(), key=replies.ITEM_KEYS.__getitem__)
        keys = known[:1] or [key for key in lists if fold(key).rstrip("s") in fold(tool.name)]
        if len(keys) != 1:
            choices = " or ".join(map(quoted, [*lists][:5]))
            raise PagingError(f"paginate: the result has several lists; pass items_key={choices}")
        return lists[keys[0]]
    if lists:
        return next(iter(lists.values()))
    # Some servers leave an empty list out, or send null for it.
    if (metadata and tool.controls.any) or all(raw == Raw(b"null") for raw in level.values()):
        return b"[]"
    raise PagingError(f"paginate: {tool.call_name} returned no list; call it directly")


def _read_page(tool: Tool, result: bytes, options: Mapping[str, Any]) -> tuple[Raw | bytes, Any]:
    """A page's items, and what it says about paging."""
    result = result.strip()
    if result.startswith(b"[") or result == b"null":
        return (b"[]", {}) if result == b"null" else replies.split_list(result)
    if not result.startswith(b"{"):
        raise PagingError(f"paginate: {tool.call_name} returned no list; call it directly")
    levels = replies.unwrap(top := replies.members(result))
    path = options.get("items_key", "")
    if (parent := _value_at(top, path.rpartition(".")[0])) is not None and replies.is_object(
        parent
    ):
        levels = [top, replies.members(parent)]
    metadata = replies.read_metadata(levels)
    for option, role in (("next_key", "cursor"), ("more_key", "more")):
        if option in options:
            raw = _value_at(top, options[option])
            # A last page may leave its cursor out, but then nothing else says that there is more.
            expected = role == "more" or metadata.get("more") or metadata.get("cursor")
            if raw is None and _PREVIOUS not in options and expected:
                raise PagingError(f"paginate: the result has no key {quoted(options[option])}")
            if role == "cursor":
                metadata = {"more": metadata.get("more")}
            value = None if raw is None else msgspec.json.decode(raw)
            metadata[role] = value if role == "cursor" else _flag(value) or False
    if not path:
        return _items(tool, levels[-1], metadata), metadata
    items = _value_at(top, path)
    if items == Raw(b"null") or (items is None and _PREVIOUS in options):
        return b"[]", metadata
    if items is None or not replies.is_list(items):
        raise PagingError(f"paginate: the result has no list at {quoted(path)}")
    return items, metadata


def split_page(
    tool: Tool,
    arguments: Mapping[str, Any],
    result: bytes,
    options: Mapping[str, Any],
    meta: bytes = b"",
) -> bytes:
    """JSON: a page's items, byte for byte, and the next call's keywords or null.

    Raises PagingError rather than end early where a page says that there is more.
    """
    try:
        checked = _checked_options(options)
        items, metadata = _read_page(tool, result, checked)
        rows, is_bare = replies.count(items), result.lstrip().startswith(b"[")
        # `_meta` can lead to a next page. Nothing in it ends the reading.
        for said in (_with_meta(metadata, meta), metadata):
            page = _Page(tool, arguments, said, items, rows, checked, is_bare=is_bare)
            if (step := page.step()).more and step.following:
                break
        before = page.previous
        if before and before.guess and before.checksum == zlib.crc32(memoryview(items)):
            raise WrongGuess
        keywords = None if options.get("max_pages") == 1 else _next_call(tool, page, step, options)
        return b"".join((b"[", items, b",", msgspec.json.encode(keywords), b"]"))
    except replies.UNREADABLE as error:
        raise PagingError(f"paginate: cannot read this page: {plain(str(error), 100)}") from None


def after_wrong_guess(options: Mapping[str, Any]) -> ResultInfo | None:
    """What it means if this call of `paginate` is refused or ignored. None if it was no guess.

    An offset that is no count is a cursor, and the page before gave none, so it was the last.
    """
    try:
        guess = msgspec.convert(options.get(_PREVIOUS, []), _PreviousPage).guess
    except msgspec.ValidationError:
        return None
    return ResultInfo(more=guess == "id") if guess else None


def _next_call(tool: Tool, page: _Page, step: _NextPage, options: Mapping[str, Any]) -> Any:
    previous = page.previous
    checksum = zlib.crc32(memoryview(page.items)) if step.counted else 0
    if step.counted and step.more is None and previous:
        if previous.checksum == checksum:
            raise PagingError(f"paginate: {tool.call_name} gave the same page twice")
        if page.rows < previous.rows:
            return None
    if step.following is None:
        if step.more:
            raise PagingError(
                f"paginate: {tool.call_name} says that there is more, but not how to get it;"
                " pass next_key= and cursor_param=, or page_param=, or offset_param="
            )
        return None
    if all(page.arguments.get(key) == value for key, value in step.following.items()):
        raise PagingError(f"paginate: {tool.call_name} gave the same cursor twice")
    own = {key: value for key, value in page.arguments.items() if key not in tool.parameters.bound}
    keywords = {**own, **step.following, **options}
    if "max_pages" in options:
        keywords["max_pages"] -= 1
    if step.counted:
        keywords[_PREVIOUS] = _PreviousPage(page.rows, checksum, step.first, step.guess)
    elif options:
        keywords[_PREVIOUS] = _PreviousPage()
    return keywords
