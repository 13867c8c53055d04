"""Reports errors and warnings in terms of the script's own lines."""

import opcode
import traceback
from types import TracebackType
from typing import Any

from _cell.calls import SCRIPT
from _cell.values import sendable

_TEXT = 2000
_RAISE = opcode.opmap["RAISE_VARARGS"]

sources: dict[str, str] = {}
notices: list[dict[str, str]] = []


def warn(kind: str, message: str) -> None:
    notice = {"kind": kind, "message": sendable(message[:300])}
    if notice not in notices and len(notices) < 5:
        notices.append(notice)


def _frames(error: BaseException) -> list[tuple[str, int, str]]:
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename in sources and line
    ]
    # A gathered call fails where it is awaited, but what helps is where it was made.
    line = getattr(error, "_line", None)
    if isinstance(line, int) and (not frames or frames[-1][1] != line):
        frames.append((SCRIPT, line, "<call>"))
    return frames


def _headline(error: BaseException) -> str:
    name = type(error).__name__
    try:
        if isinstance(error, AttributeError | ImportError):  # These gain a "Did you mean".
            return traceback.format_exception_only(error)[0].strip()[:_TEXT]
        text = str(error)
    except Exception:
        text = ""
    return f"{name}: {text[:_TEXT]}" if text else name


def _traceback(error: BaseException, depth: int = 0) -> str:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    text = f"{_traceback(cause, depth + 1)}\nThat led to:\n" if cause and depth < 2 else ""
    frames = _frames(error)
    text += "Traceback (most recent call last):\n"
    for file, line, function in frames if len(frames) <= 8 else frames[:2] + frames[-6:]:
        quoted = "".join(sources[file].split("\n")[line - 1 : line]).strip()[:200]
        text += f'  File "{file}", line {line}, in {function}\n    {quoted}\n'
    return text + _headline(error)[:300] + "\n"


def _raised_by_script(tb: TracebackType | None) -> bool:
    while tb and tb.tb_next:
        tb = tb.tb_next
    if tb is None or tb.tb_frame.f_code.co_filename not in sources:
        return False
    return tb.tb_frame.f_code.co_code[tb.tb_lasti] == _RAISE


def failure(error: BaseException) -> dict[str, Any]:
    """An uncaught exception, in the format that the host reads."""
    while isinstance(error, BaseExceptionGroup):  # A TaskGroup wraps the error that matters.
        error = error.exceptions[0]
    lines = [line for file, line, _ in _frames(error) if file == SCRIPT]
    described: dict[str, Any] = {
        "kind": "exception",
        "exception": sendable(type(error).__name__[:100]),
        "message": sendable(_headline(error)),
        "line": lines[-1] if lines else None,
    }
    if type(error) in (MemoryError, RecursionError) and not _raised_by_script(error.__traceback__):
        return described | {"kind": "memory" if type(error) is MemoryError else "stack"}
    return described | {"traceback": sendable(_traceback(error))}


def syntax_failure(error: Exception) -> dict[str, Any]:
    if not isinstance(error, SyntaxError):
        return {"kind": "syntax", "message": "SyntaxError: the script nests too deeply to parse"}
    message = f"{type(error).__name__}: {error.msg[:_TEXT]}"
    return {"kind": "syntax", "message": sendable(message), "line": error.lineno or None}
