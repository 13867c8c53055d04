"""Says why a run on Monty ended early, in terms of the script's own lines."""

import re
from typing import Literal

from pydantic_monty import Frame, MontyRuntimeError, MontySyntaxError

from toolcell.engines.base import Failure
from toolcell.engines.monty.gaps import missing_feature
from toolcell.engines.monty.program import MAIN, Program
from toolcell.limits import Limits, show_limit

_MARK = "\x1f\u2063"
"""Divides the message that carries an exception of a class that Monty lacks (tc_errors.py)."""
_TEXT = 2000
_OUT_OF_MEMORY = re.compile(r"memory limit exceeded: \d+ bytes > \d+ bytes|the worker exceeded")


def unsupported(feature: str, line: int | None = None, hint: str | None = None) -> Failure:
    return Failure(
        kind="unsupported",
        message=f"Monty does not support {feature[:300]}. The Wasm engine does.",
        line=line,
        hint=f'{hint or "Do without it"}, or run with engine = "wasm".',
    )


def reached(
    limit: Literal["memory", "fuel", "stack", "output"], limits: Limits, line: int | None = None
) -> Failure:
    size = "" if limit == "stack" else f" of {show_limit(limit, getattr(limits, limit))}"
    message = f"The script reached its {limit} limit{size}."
    return Failure(kind="limit", limit=limit, message=message, line=line)


def beyond_script(
    name: str, message: str, program: Program, limits: Limits, line: int | None
) -> Failure | None:
    """The failure, if this error is one that a script must not catch."""
    if _is_scripts_own(message, program):
        return None
    if name == "RecursionError" and message.startswith("maximum recursion depth exceeded"):
        return reached("stack", limits, line)
    feature = missing_feature(name, message)
    return unsupported(feature, line) if feature else None


def _is_scripts_own(message: str, program: Program) -> bool:
    sources = (unit.source for unit in program.units.values())
    return message[:300] in program.own_messages or any(message in text for text in sources)


def explain(
    error: MontyRuntimeError | MontySyntaxError, program: Program, limits: Limits, *, spent: bool
) -> Failure | None:
    """None for a clean `sys.exit`. `spent` says whether the time for the fuel has passed."""
    frames = _frames(error.traceback(), program)
    line = next((line for file, line, _ in reversed(frames) if file == MAIN), None)
    name, message = type(error.exception()).__name__, error.display("msg")
    # A script can raise one too, but then some function is running.
    if name == "SyntaxError" and not any(frame.function_name for frame in error.traceback()):
        if line is None and "deeply nested" not in message:
            line = program.units[MAIN].source.rstrip().count("\n") + 1
        return Failure(kind="syntax", message=f"SyntaxError: {message[:_TEXT]}", line=line)
    if name == "TimeoutError" and spent and message.startswith("feed time limit exceeded"):
        return reached("fuel", limits, line)
    if (
        name == "MemoryError"
        and _OUT_OF_MEMORY.match(message)
        and not _is_scripts_own(message, program)
    ):
        return reached("memory", limits, line)
    if message.count(_MARK) >= 3:
        message, name, raised_at, _ = message.rsplit(_MARK, 3)
        if re.fullmatch(r"[1-9][0-9]{0,6}", raised_at) and int(raised_at) != line:
            line = int(raised_at)
            frames.append((MAIN, line, "<call>"))
    elif failure := beyond_script(name, message, program, limits, line):
        return failure
    elif name == "KeyError":
        # Monty keeps only the text of a key, so digits may have been a number or a string.
        message = message if message.isdigit() else repr(message)
    if name == "SystemExit" and message in ("", "0", "None"):
        return None
    headline = f"{name[:100]}: {message[:_TEXT]}" if message else name[:100]
    return Failure(
        kind="exception",
        message=headline,
        exception=name[:100],
        line=line,
        traceback=_traceback(frames, program, headline),
    )


def _frames(frames: list[Frame], program: Program) -> list[tuple[str, int, str]]:
    return [
        (frame.filename, line, frame.function_name or "<module>")
        for frame in frames
        if frame.filename in program.units
        and (line := program.units[frame.filename].line(frame.line))
    ]


def _quote(program: Program, file: str, line: int) -> str:
    return "".join(program.units[file].source.split("\n")[line - 1 : line]).strip()[:200]


def _traceback(frames: list[tuple[str, int, str]], program: Program, headline: str) -> str:
    text = "Traceback (most recent call last):\n"
    for file, line, function in frames if len(frames) <= 8 else frames[:2] + frames[-6:]:
        text += f'  File "{program.units[file].name}", line {line}, in {function[:100]}\n'
        text += f"    {_quote(program, file, line)}\n"
    return f"{text}{headline[:300]}\n"
