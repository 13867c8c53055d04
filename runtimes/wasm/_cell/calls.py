"""Sends tool calls to the host, and receives their answers."""

import asyncio
import functools
import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from _cell.values import to_json, to_message

SCRIPT = "<script>"
NO_CALL = -1
_LARGE = 200_000
# The host refuses a larger message, and each call's arguments well before that.
_BATCH = 1_000_000
_MAX_ARGUMENTS = 8 * 1024 * 1024

_WARM_UP_ANSWER = '[1,null,{"e":"f"}]'

_decode = json.JSONDecoder().raw_decode


class ToolError(Exception):
    """A tool call failed."""

    __module__ = "builtins"
    retry_after: float | None = None

    @functools.cached_property
    def message(self) -> str:
        return str(self)


class ToolDenied(ToolError):
    """The policy, or an approver, refused a tool call."""

    __module__ = "builtins"


_ERRORS = {"ToolError": ToolError, "ToolDenied": ToolDenied}


def _failure(kind: str, message: str, retry_after: float | None) -> ToolError:
    error = _ERRORS[kind](message)
    error.retry_after = retry_after
    return error


def script_line() -> int | None:
    """The line of the script that is running now."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename != SCRIPT:
        frame = frame.f_back
    return frame.f_lineno if frame else None


class Started(asyncio.Future):
    """A call that runs while the script goes on."""

    id: int
    line: int | None

    def cancel(self, msg: object = None) -> bool:
        if wire.waiting.pop(self.id, None) is not None:
            wire.cancels.append(self.id)
        return super().cancel(msg)


class _Wire:
    """Buffers calls until the script next waits, so that gathered ones go in one message."""

    def __init__(self) -> None:
        self.send: Callable[[str], str] = lambda message: _WARM_UP_ANSWER
        self.count = 0
        self.starts: list[dict[str, Any]] = []
        self.held = 0
        self.cancels: list[int] = []
        self.waiting: dict[int, Started] = {}
        self.clock: float | None = None

    def start(self, via: str, name: str, args: Any, kwargs: Any, paged: bool) -> int:
        # One character over is enough for the host to refuse the call and list it.
        arguments = to_json([args, kwargs])[: _MAX_ARGUMENTS + 1]
        if not arguments.isascii():
            try:
                arguments = arguments.encode()[: _MAX_ARGUMENTS + 4].decode(errors="ignore")
            except UnicodeEncodeError:
                problem = f"the arguments of {name} hold a lone surrogate, which is not text"
                raise ToolError(problem) from None
        self.count += 1
        name = name[:300].encode("utf-8", "replace").decode()
        call = {"id": self.count, "via": via, "name": name, "arguments": arguments}
        self.starts.append(call | {"line": script_line(), "paged": paged})
        self.held += len(arguments) + 500
        if self.held > _BATCH:
            self.exchange(None)
        return self.count

    def exchange(self, wait: dict[str, Any] | None) -> Any:
        message = to_message({"start": self.starts, "cancel": self.cancels, "wait": wait})
        self.starts, self.cancels, self.held, self.clock = [], [], 0, None
        answer = self.send(message)
        if answer.isdigit():
            bytes(int(answer) + 64)  # Raises MemoryError unless there is room for the answer.
            answer = self.send("")
        if len(answer) < _LARGE or not gc.isenabled():
            return _decode(answer)[0]
        # Parsed JSON has no cycles, so the collector would walk these rows for nothing.
        gc.collect(0)
        gc.disable()
        try:
            return _decode(answer)[0]
        finally:
            gc.freeze()
            gc.enable()


wire = _Wire()


def finish(id: int) -> Any:
    """Block until a call is answered."""
    _, error, value = wire.exchange({"only": id})
    if error:
        raise _failure(error, *value)
    return value


def call(via: str, name: str, args: Any, kwargs: Any) -> Any:
    return finish(wire.start(via, name, args, kwargs, False))


def start(via: str, name: str, args: Any, kwargs: Any) -> Started:
    """Make a call without blocking."""
    id = wire.start(via, name, args, kwargs, False)
    future = wire.waiting[id] = Started()
    future.id, future.line = id, script_line()
    return future


def poll(seconds: float | None) -> None:
    """Wait for the answer to any started call, for at most that long."""
    if answer := wire.exchange({"seconds": seconds}):
        id, error, value = answer
        future = wire.waiting.pop(id)
        if error:
            failure = _failure(error, *value)
            failure._line = future.line
            future.set_exception(failure)
        else:
            future.set_result(value)


def sleep(seconds: float, /) -> None:
    if not seconds >= 0:
        raise ValueError("sleep length must be non-negative")
    wire.exchange({"only": NO_CALL, "seconds": min(float(seconds), 1e9)})


def flush() -> None:
    if wire.starts or wire.cancels:
        wire.exchange(None)


def now() -> float:
    """The clock moves only in an exchange, so one reading serves until the next."""
    if wire.clock is None:
        wire.clock = time.monotonic()
    return wire.clock
