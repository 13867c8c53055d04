"""The parameters of a tool that select a page, found by their names."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from toolcell.catalog.names import fold
from toolcell.catalog.types import ANY, Type, description_of
from toolcell.replies import may_hold_paging, whole_number

if TYPE_CHECKING:
    from toolcell.catalog.tool import Parameters

# By role, best first.
_PARAMETER_NAMES = {
    "cursor": "cursor page_token next_page_token next_token next_cursor start_cursor page_cursor"
    " continuation_token pagination_token continuation continue after_cursor exclusive_start_key"
    " scroll_id marker bookmark after starting_after after_id start_after",
    "page": "page page_number page_num page_no page_index",
    "offset": "offset skip start_at start_index start from",
    "size": "per_page page_size limit max_results max_items",
}
# These take the id of a row, unless they take a date.
_BY_ROW_NAMES = "starting_after after_id start_after after since_id before before_id max_id"
_BY_ROW = frozenset(map(fold, _BY_ROW_NAMES.split()))
_SAYS_ID = re.compile(r"(?i)\bid\b")
_SAYS_DATE = re.compile(r"(?i)\b(?:date|timestamp|this time|ISO|RFC ?3339|YYYY)")
_SORT_ORDER = re.compile(r"(?i)\b(?:sorted|ordered) by[^.]*")
# Other whole numbers that may be a page's size or position, by the words in their names.
_LIKE_SIZE = re.compile(r"(?i)limit|size|count|max|top|take|per_?page|^num|^(?:first|last|n|k)$")
_LIKE_POSITION = re.compile(r"(?i)offset|skip|start|page|from|row|index|position")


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

    @property
    def takes_id(self) -> bool:
        return _SAYS_ID.search(self.description) is not None

    @property
    def takes_date(self) -> bool:
        says_date = _SAYS_DATE.search(_SORT_ORDER.sub("", self.description))
        return not self.takes_id and says_date is not None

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
            description = f"{p.schema.get('format', '')} {description_of(p.schema)}"
            about = p.schema.get("default"), description[:1000]
            self.named.setdefault(fold(p.wire), PagingParameter((p.wire,), p.type, first, *about))
        for p in parameters.listed:
            for field in (field for option in p.type.options for field in option.fields):
                if len(parameters.listed) == 1 or may_hold_paging(p.wire):
                    self.named.setdefault(
                        fold(field.name),
                        PagingParameter(
                            (p.wire, field.name), field.type, description=field.description[:1000]
                        ),
                    )
        self.cursor, self.page, self.offset, self.size = map(self._best, _PARAMETER_NAMES)
        self.any = bool(self.cursor or self.page or self.offset)
        by_row = map(self.named.get, _BY_ROW)
        self.by_row = any(each and not each.takes_date for each in by_row)
        """Whether the tool seems to continue from a row that the caller names."""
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


def split_query(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The arguments that choose the rows, and as text those that say where among them to start."""
    query, position = {}, []
    for name, value in arguments.items():
        is_id = name.lower().endswith("id")
        is_number = type(value) is int and not is_id
        if is_number and _LIKE_SIZE.search(name):
            continue
        is_row = (is_number or is_id) and fold(name) in _BY_ROW
        if not (is_row or (is_number and _LIKE_POSITION.search(name))):
            query[name] = value
        elif value:
            position.append(f"{name}={value}")
    return query, " ".join(sorted(position))
