"""The conventions of paged tools: which parameters select a page, and what a page says of it.

Results are opened as `msgspec.Raw`, so items are skipped over and never rebuilt.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from toolcell.catalog.names import fold
from toolcell.catalog.types import ANY, Type

if TYPE_CHECKING:
    from toolcell.catalog.tool import Parameters

Members = dict[str, Raw]

members = msgspec.json.Decoder(Members).decode
elements = msgspec.json.Decoder(list[Raw]).decode
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)

_MAX_FACT = 64 * 1024
_MAX_WRAPPERS = 4

# Best first. A page's own `next_...` is sure; a plain `cursor` may only echo the request.
_FACTS = {
    "cursor": "next_cursor next_page_token next_token next_page_cursor next_continuation_token"
    " continuation_token next_marker end_cursor after_cursor last_evaluated_key scroll_id",
    "echo": "cursor after page_token pagination_token continuation continue bookmark marker",
    "link": "next next_url next_link next_page_url",
    "more": "has_more has_next_page has_next has_more_pages has_more_results more is_truncated",
    "last": "is_last is_last_page last",
    "last_id": "last_id",
    "next_page": "next_page next_page_number",
    "next_offset": "next_offset next_start",
    "page": "page current_page page_number",
    "pages": "total_pages page_count num_pages last_page pages",
    "size": "per_page page_size limit",
    "total": "total total_count total_results total_items total_records total_elements",
    "count": "count",
    "box": "page_info pagination paging meta _meta metadata response_metadata links _links cursors"
    " info",
}
_CONTROLS = {
    "cursor": "cursor page_token next_page_token next_token next_cursor start_cursor page_cursor"
    " continuation_token pagination_token continuation continue after_cursor exclusive_start_key"
    " scroll_id marker bookmark after starting_after after_id start_after",
    "page": "page page_number page_num page_no page_index",
    "offset": "offset skip start_at start_index start from",
    "size": "per_page page_size limit",
}
_ITEMS = "items results data records rows nodes edges values value entries hits content"
_ASIDES = "errors warnings messages links included facets columns fields filters sort"


def _styles(snake: str) -> set[str]:
    pascal = snake.title().replace("_", "")
    return {snake, pascal, pascal[0].lower() + pascal[1:], snake.replace("_", "-"), fold(snake)}


def _ranks(names: str) -> dict[str, int]:
    return {style: rank for rank, name in enumerate(names.split()) for style in _styles(name)}


_FACT_KEYS = {
    style: (rank, fact) for fact, names in _FACTS.items() for style, rank in _ranks(names).items()
}
_BOXES = ("box", "link", "echo", "page", "pages")
ITEM_KEYS = _ranks(_ITEMS)
ASIDE_KEYS = _ranks(_ASIDES)


class Control(Struct, frozen=True):
    """A parameter, or a key of an object parameter, that selects a page."""

    path: tuple[str, ...]
    type: Type = ANY
    first: int = 1

    def read(self, arguments: Mapping[str, Any]) -> Any:
        """Its value in a call, or None."""
        value: Any = arguments
        for step in self.path:
            value = value.get(step) if isinstance(value, dict) else None
        return value

    def set(self, arguments: Mapping[str, Any], value: Any) -> dict[str, Any]:
        """The one argument that changes when this takes `value`."""
        takes = {option.text for option in self.type.options} - {"None"}
        if takes == {"str"} and type(value) is int:
            value = str(value)
        elif takes and takes <= {"int", "float"} and whole_number(value) is not None:
            value = whole_number(value)
        if len(self.path) == 1:
            return {self.path[0]: value}
        outer = arguments.get(self.path[0])
        return {self.path[0]: {**(outer if isinstance(outer, dict) else {}), self.path[1]: value}}


class Controls:
    """A tool's paging parameters, by convention."""

    def __init__(self, parameters: "Parameters") -> None:
        self.named: dict[str, Control] = {}
        for p in parameters.listed:
            first = 0 if p.schema.get("default", p.schema.get("minimum")) == 0 else 1
            self.named.setdefault(fold(p.wire), Control((p.wire,), p.type, first))
        for p in parameters.listed:
            for field in (field for option in p.type.options for field in option.fields):
                if len(parameters.listed) == 1 or _FACT_KEYS.get(p.wire, (0, ""))[1] in _BOXES:
                    self.named.setdefault(
                        fold(field.name), Control((p.wire, field.name), field.type)
                    )
        self.cursor, self.page, self.offset, self.size = map(self._best, _CONTROLS)
        self.any = bool(self.cursor or self.page or self.offset)
        if not self.any and parameters.open:
            self.cursor = Control(("cursor",))

    def _best(self, role: str) -> Control | None:
        for name in _CONTROLS[role].split():
            if control := self.named.get(name.replace("_", "")):
                counts = any(option.text in ("int", "float") for option in control.type.options)
                # `start` and `from` are as often dates or addresses.
                vague = name in ("start", "from", "start_at") and not counts
                if not vague and not control.type.fields and control.type.text != "bool":
                    return control
        return None


def whole_number(value: object) -> int | None:
    """A count, also where a server sends it as text."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 40:
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def is_list(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[")


def is_object(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("{")


def count(raw: Raw | bytes) -> int:
    """How many items a JSON array has."""
    if len(raw) > _MAX_FACT and memoryview(raw)[1] not in b'{["':
        text = bytes(raw)
        # Millions of bare numbers would cost far more as a list than as text.
        if b"," in text and b'"' not in text and b"{" not in text and text.find(b"[", 1) < 0:
            return text.count(b",") + 1
    return len(elements(raw))


def unwrap(top: Members) -> list[Members]:
    """`top` and the objects below it, down to the one that holds the lists."""
    levels = [top]
    while len(levels) <= _MAX_WRAPPERS and not lists_of(levels[-1], asides=False):
        inner = {k: v for k, v in levels[-1].items() if k not in _FACT_KEYS and is_object(v)}
        keys = [key for key in inner if key in ITEM_KEYS or key == "result"] or [*inner]
        if len(keys) != 1:
            break
        levels.append(members(inner[keys[0]]))
    return levels


def lists_of(level: Members, *, asides: bool = True) -> Members:
    """The members that are arrays."""
    return {k: v for k, v in level.items() if (asides or k not in ASIDE_KEYS) and is_list(v)}


def read_facts(levels: Iterable[Members]) -> dict[str, Any]:
    """What a page says about paging, by the names in `_FACTS`."""
    facts: dict[str, Any] = {}
    queue = [(level, 0) for level in levels][::-1]
    for level, depth in queue:
        for key in sorted(level.keys() & _FACT_KEYS.keys(), key=lambda k: (_FACT_KEYS[k], k)):
            raw, fact = level[key], _FACT_KEYS[key][1]
            if fact in _BOXES and is_object(raw):
                if depth < 2 and len(queue) < 16:
                    queue.append((members(raw), depth + 1))
            elif len(raw) <= _MAX_FACT and not is_list(raw) and facts.get(fact) is None:
                facts[fact] = msgspec.json.decode(raw)
    facts.pop("box", None)
    return facts
