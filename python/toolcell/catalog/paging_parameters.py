"""The parameters of a tool that select a page, found by their names."""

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
                if len(parameters.listed) == 1 or may_hold_paging(p.wire):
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
