"""The conventions of paged tools: which parameters select a page, and what a page says of it.

Results are opened as `msgspec.Raw`, so items are skipped over and never rebuilt.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from toolcell.catalog.names import fold, words
from toolcell.catalog.types import ANY, Type, description_of

if TYPE_CHECKING:
    from toolcell.catalog.tool import Parameters

Members = dict[str, Raw]
Roles = dict[str, tuple[int, str]]

members = msgspec.json.Decoder(Members).decode
elements = msgspec.json.Decoder(list[Raw]).decode
UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeError)

_MAX_METADATA = 64 * 1024
_MAX_WRAPPERS = 4

# The keys of a result that describe paging, by role, best first. "cursor" always leads to the next
# page, while "echo" may only repeat the request. "box" is an object that holds more such keys.
_RESULT_KEYS = {
    "cursor": "next_cursor next_page_token next_token next_page_cursor next_continuation_token"
    " continuation_token next_marker end_cursor after_cursor last_evaluated_key scroll_id",
    "echo": "cursor after page_token pagination_token continuation continue bookmark marker",
    "link": "next next_url next_link next_page_url",
    "more": "has_more has_next_page has_next has_more_pages has_more_results more is_truncated",
    "last": "is_last is_last_page last",
    "last_id": "last_id",
    "next_page": "next_page next_page_number",
    "next_offset": "next_offset next_start",
    "offset": "offset",
    "page": "page current_page page_number",
    "pages": "total_pages page_count num_pages last_page pages",
    "size": "per_page page_size limit",
    "total": "total total_count total_results total_items total_records total_elements",
    "count": "count",
    "box": "page_info pagination paging meta _meta metadata response_metadata links _links cursors"
    " info",
}
_PARAMETER_NAMES = {
    "cursor": "cursor page_token next_page_token next_token next_cursor start_cursor page_cursor"
    " continuation_token pagination_token continuation continue after_cursor exclusive_start_key"
    " scroll_id marker bookmark after starting_after after_id start_after",
    "page": "page page_number page_num page_no page_index",
    "offset": "offset skip start_at start_index start from",
    "size": "per_page page_size limit max_results max_items",
}
# Further signs that a result is incomplete. They give a warning, and `paginate` does not use them.
_PARTIAL_KEYS = {
    "cut": "truncated is_truncated results_truncated incomplete_results is_partial"
    " next_url next_link next_page_url next_records_url @odata.nextLink",
    "total": "total_count total_results total_records total_elements total_size total_hits"
    " total_rows total_entries total_matches num_found nb_hits @odata.count",
    "vague": "total total_items count",
    "box": _RESULT_KEYS["box"],
}
# A vague total counts rows only among keys like these, and if the rows hold no amounts to add up.
_AROUND_ROWS = (
    "ok success status object kind query expand start start_at skip max_results previous took"
    " max_score"
)
_AMOUNTS = re.compile(r"(?i)price|amount|cost|total|quantity|qty|count$|value|revenue|sum$|hours")
_ITEMS = "items results data records rows nodes edges values value entries hits content"
_EXTRAS = "errors warnings messages links included facets columns fields filters sort"


def _case_styles(snake: str) -> set[str]:
    pascal = snake.title().replace("_", "")
    return {snake, pascal, pascal[0].lower() + pascal[1:], snake.replace("_", "-"), fold(snake)}


def _ranks(names: str) -> dict[str, int]:
    return {style: rank for rank, name in enumerate(names.split()) for style in _case_styles(name)}


def _roles(table: dict[str, str]) -> Roles:
    return {
        style: (rank, role)
        for role, names in table.items()
        for style, rank in _ranks(names).items()
    }


_ROLE_OF, _PARTIAL_ROLE_OF = _roles(_RESULT_KEYS), _roles(_PARTIAL_KEYS)
_CONTAINERS = ("box", "link", "echo", "page", "pages", "next_page")
_ENVELOPE_KEYS = {*_ROLE_OF, *_PARTIAL_ROLE_OF, *_ranks(_AROUND_ROWS), *_ranks(_EXTRAS)}
ITEM_KEYS = _ranks(_ITEMS)
_EXTRA_KEYS = _ranks(_EXTRAS)


class PagingParameter(Struct, frozen=True):
    """A parameter, or a key of an object parameter, that selects a page."""

    path: tuple[str, ...]
    type: Type = ANY
    first: int = 1
    default: Any = None
    description: str = ""

    @property
    def takes_only_text(self) -> bool:
        return {option.text for option in self.type.options} - {"None"} == {"str"}

    def read(self, arguments: Mapping[str, Any]) -> Any:
        """Its value in a call, or None."""
        value: Any = arguments
        for step in self.path:
            value = value.get(step) if isinstance(value, dict) else None
        return value

    def set(self, arguments: Mapping[str, Any], value: Any) -> dict[str, Any]:
        """The argument to send so that this parameter has `value`."""
        takes = {option.text for option in self.type.options} - {"None"}
        if self.takes_only_text and type(value) is int:
            value = str(value)
        elif takes and takes <= {"int", "float"} and whole_number(value) is not None:
            value = whole_number(value)
        if len(self.path) == 1:
            return {self.path[0]: value}
        outer = arguments.get(self.path[0])
        return {self.path[0]: {**(outer if isinstance(outer, dict) else {}), self.path[1]: value}}


class PagingParameters:
    """A tool's paging parameters, by convention."""

    def __init__(self, parameters: "Parameters") -> None:
        self.named: dict[str, PagingParameter] = {}
        for p in parameters.listed:
            first = 0 if p.schema.get("default", p.schema.get("minimum")) == 0 else 1
            about = p.schema.get("default"), description_of(p.schema)[:1000]
            self.named.setdefault(fold(p.wire), PagingParameter((p.wire,), p.type, first, *about))
        for p in parameters.listed:
            for field in (field for option in p.type.options for field in option.fields):
                if len(parameters.listed) == 1 or _ROLE_OF.get(p.wire, (0, ""))[1] in _CONTAINERS:
                    self.named.setdefault(
                        fold(field.name),
                        PagingParameter(
                            (p.wire, field.name), field.type, description=field.description[:1000]
                        ),
                    )
        self.cursor, self.page, self.offset, self.size = map(self._best, _PARAMETER_NAMES)
        self.any = bool(self.cursor or self.page or self.offset)
        if not self.any and parameters.open:
            self.cursor = PagingParameter(("cursor",))

    def size_asked(self, arguments: Mapping[str, Any]) -> int | None:
        return whole_number(self.size.read(arguments)) if self.size else None

    def size_of(self, arguments: Mapping[str, Any]) -> int | None:
        """The page size of a call, as it asked or else by default."""
        return self.size_asked(arguments) or (
            whole_number(self.size.default) if self.size else None
        )

    def _best(self, role: str) -> PagingParameter | None:
        for name in _PARAMETER_NAMES[role].split():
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
    if len(raw) > _MAX_METADATA and memoryview(raw)[1] not in b'{["':
        text = bytes(raw)
        # Millions of bare numbers would cost far more as a list than as text.
        if b"," in text and b'"' not in text and b"{" not in text and text.find(b"[", 1) < 0:
            return text.count(b",") + 1
    return len(elements(raw))


def unwrap(top: Members) -> list[Members]:
    """`top` and the objects below it, down to the one that holds the lists."""
    levels = [top]
    while len(levels) <= _MAX_WRAPPERS and not lists_of(levels[-1], extras=False):
        inner = {k: v for k, v in levels[-1].items() if k not in _ROLE_OF and is_object(v)}
        keys = [key for key in inner if key in ITEM_KEYS or key == "result"] or [*inner]
        if len(keys) != 1:
            break
        levels.append(members(inner[keys[0]]))
    return levels


def lists_of(level: Members, *, extras: bool = True) -> Members:
    """The members that are arrays. `extras` are those such as `errors`, which hold no items."""
    return {k: v for k, v in level.items() if (extras or k not in _EXTRA_KEYS) and is_list(v)}


def read_metadata(levels: Iterable[Members], role_of: Roles = _ROLE_OF) -> dict[str, Any]:
    """What a page says about paging, by the roles in `_RESULT_KEYS`."""
    metadata: dict[str, Any] = {}
    queue = [(level, 0) for level in levels][::-1]
    for level, depth in queue:
        for key in sorted(level.keys() & role_of.keys(), key=lambda k: (role_of[k], k)):
            raw, role = level[key], role_of[key][1]
            if role in _CONTAINERS and is_object(raw):
                if depth < 2 and len(queue) < 16:
                    queue.append((members(raw), depth + 1))
            elif len(raw) <= _MAX_METADATA and not is_list(raw) and metadata.get(role) is None:
                metadata[role] = msgspec.json.decode(raw)
    metadata.pop("box", None)
    return metadata


def read_meta(meta: bytes) -> dict[str, Any]:
    """What a reply's `_meta` says about paging. Its keys may have a prefix, as `example.com/`."""
    if meta.startswith(b"{") and len(meta) <= _MAX_METADATA:
        with contextlib.suppress(*UNREADABLE):
            return read_metadata([{k.rpartition("/")[2]: v for k, v in members(meta).items()}])
    return {}


def is_cut(levels: list[Members]) -> bool:
    """Whether a result says that it was cut short, or gives a link to the rest."""
    cut = read_metadata(levels, _PARTIAL_ROLE_OF).get("cut")
    return cut is True or (isinstance(cut, str) and "/" in cut)


def stated_total(levels: list[Members], *, has_paging: bool) -> int | None:
    """How many rows a result says that there are in all, if that is more than it holds."""
    lists = lists_of(levels[-1], extras=False)
    own = {style: (0, "total") for key in [*lists][:4] for style in _totals_of(key)}
    metadata = read_metadata(levels, own | _PARTIAL_ROLE_OF)
    stated = metadata.get("total", metadata.get("vague"))
    # Elasticsearch wraps its count in an object.
    total = whole_number(stated.get("value") if isinstance(stated, dict) else stated)
    if isinstance(stated, float) or not total or not 0 < sum(map(count, lists.values())) < total:
        return None
    others = [key for key in levels[-1] if key not in lists and key not in own]
    outer = [key for level in levels[:-1] for key, raw in level.items() if not is_object(raw)]
    is_envelope = _ENVELOPE_KEYS.issuperset([*others, *outer])
    first = elements(max(lists.values(), key=len))[0]
    if "total" in metadata:
        return total if is_envelope or is_object(first) else None
    if is_object(first):
        has_amounts = any(_AMOUNTS.search(key[:80]) for key in members(first))
    else:
        has_amounts = memoryview(first)[0] != ord('"')
    return total if is_envelope and (has_paging or not has_amounts) else None


def _totals_of(key: str) -> set[str]:
    """As `total_issues` beside the list `issues`."""
    return _case_styles("_".join(["total", *words(key[:80])]))
