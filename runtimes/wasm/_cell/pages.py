"""What `paginate` gives: a list that reads a page when one of its items is first needed."""

import ast
import functools
import json
import opcode
import sys
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from _cell import calls, report
from _cell.loop import awaitable

_iterencode = json.JSONEncoder.iterencode
_ADD_IN_PLACE = bytes([opcode.opmap["BINARY_OP"], opcode._nb_ops.index(("NB_INPLACE_ADD", "+="))])


class _Reader:
    """Makes the tool calls of one `paginate`."""

    def __init__(self, via: str, name: str) -> None:
        self._via, self._name = via, name
        self._all_wanted = False
        self._seen: set[str] = set()
        self._ahead: int | None = None
        self._failure: Exception | None = None

    def items(self, args: Any, kwargs: Any) -> Iterator[Any]:
        while kwargs is not None:
            try:
                page, kwargs = self._read_page(args, kwargs)
            except Exception as error:
                self._failure = error
                raise
            args = ()
            yield from page

    def end(self) -> None:
        """Raise an earlier failure again, so that a failed read never looks like a short list."""
        if self._failure:
            raise self._failure

    def want_all(self, wanted: bool) -> None:
        """Turn reading ahead on or off. It is on only while the script needs every page."""
        self._all_wanted = wanted
        if self._ahead:  # The page before it could not be parsed or kept.
            calls.wire.cancels.append(self._ahead)
            self._ahead = None

    def _read_page(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        id = self._ahead or calls.wire.start(self._via, self._name, args, kwargs, True)
        self._ahead = None
        if self._all_wanted:
            self._ask_ahead(calls.wire.exchange({"only": id, "peek": True}))
        page, kwargs = calls.finish(id)
        if (following := json.dumps(kwargs, sort_keys=True)) in self._seen:
            problem = "gave a cursor that it had given before, so paging stopped"
            raise calls.ToolError(f"{self._name} {problem}")
        self._seen.add(following)
        return page, kwargs

    def _ask_ahead(self, kwargs: Any) -> None:
        """The server makes the next page while this one is parsed."""
        if kwargs is not None and json.dumps(kwargs, sort_keys=True) not in self._seen:
            self._ahead = calls.wire.start(self._via, self._name, (), kwargs, True)


class Pages:
    """Not a subclass of list: C code would see only the items that were read so far."""

    def __init__(self, via: str, name: str, args: Any, kwargs: Any) -> None:
        self._front: list[Any] = []
        self._peeked = self._taken = 0
        self._reader = reader = _Reader(via, name)
        # A tee keeps only what can still be reached, so a loop over `paginate(...)` streams.
        (self._rest,) = tee(chain(reader.items(args, kwargs), iter(reader.end, None)), 1)
        json.JSONEncoder.iterencode = _iterencode_pages
        if _may_be_caught():
            self._filled(1)  # So that `try: rows = paginate(tool)` sees the tool fail.

    def _filled(self, count: int | None = None) -> list[Any]:
        self._reader.want_all(count is None)
        try:
            self._front += islice(self._rest, count and max(count - len(self._front), 0))
        finally:
            self._reader.want_all(False)
        return self._front

    def __iter__(self) -> Iterator[Any]:
        return chain(self._front[:], self._rest.__copy__())

    def __next__(self) -> Any:
        self._peeked = max(self._peeked - 1, 0)
        return self._front.pop(0) if self._front else next(self._rest)

    def __bool__(self) -> bool:
        return bool(self._filled(1))

    def __len__(self) -> int:
        return len(self._filled())

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int) and key >= 0:
            return self._filled(key + 1)[key]
        is_bounded = isinstance(key, slice) and key.stop is not None
        if is_bounded and min(key.start or 0, key.stop, key.step or 0) >= 0:
            return self._filled(key.stop)[key]
        return self._filled()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._filled()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._filled()[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        return getattr(self._filled(), name)

    def __eq__(self, other: object) -> bool:
        return self._filled() == other

    def __add__(self, other: Any) -> Any:
        return self._filled() + other

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, list):
            return NotImplemented
        # Python tries this before a list's own `+=`, which has to extend that list in place.
        frame = sys._getframe(1)
        if frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] == _ADD_IN_PLACE:
            return NotImplemented
        return other + self._filled()

    def __reduce__(self) -> Any:
        return list, (self._filled(),)

    def __await__(self) -> Any:
        return awaitable(self._filled()).__await__()

    def __aiter__(self) -> Any:
        return _each(iter(self))

    def __repr__(self) -> str:
        return repr(self._filled())


def peek_batch(rows: Any, size: Any) -> Iterator[Any]:
    """`_tc_peek`: `islice` outside a `while` loop. Counts the items, and leaves them in place."""
    return islice(_counted(rows) if isinstance(rows, Pages) else rows, size)


def _counted(rows: Pages) -> Iterator[Any]:
    for count, item in enumerate(rows, 1):
        rows._peeked = count
        yield item


def take_batch(rows: Any, size: Any) -> Iterator[Any]:
    """`_tc_take`: `islice` in a `while` loop. Removes its items and those of an earlier peek."""
    if isinstance(rows, Pages):
        while rows._peeked:
            next(_taken(rows), None)
        rows = _taken(rows)
    return islice(rows, size)


def _taken(rows: Pages) -> Iterator[Any]:
    for item in iter(rows.__next__, object()):
        rows._taken += 1
        yield item


def whole_length(rows: Any) -> int:
    """`_tc_len`: `len`, with the items that `_tc_take` has removed."""
    return len(rows) + (rows._taken if isinstance(rows, Pages) else 0)


def _may_be_caught() -> bool:
    """Whether the script is inside the body of a `try` with an `except`, or of a `with`."""
    frame = sys._getframe()
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        has_handlers = file in report.sources and frame.f_code.co_exceptiontable
        if has_handlers and any(frame.f_lineno in lines for lines in _handled_lines(file)):
            return True
    return False


@functools.cache
def _handled_lines(file: str) -> list[range]:
    return [
        range(node.body[0].lineno, node.body[-1].end_lineno + 1)
        for node in ast.walk(ast.parse(report.sources[file]))
        if isinstance(node, ast.With) or getattr(node, "handlers", None)
    ]


async def _each(items: Iterator[Any]) -> Any:
    for item in items:
        yield item


def _iterencode_pages(self: json.JSONEncoder, value: Any, _one_shot: bool = False) -> Any:
    default = self.default
    self.default = lambda other: list(other) if isinstance(other, Pages) else default(other)
    try:
        return _iterencode(self, value, _one_shot)
    finally:
        self.default = default
