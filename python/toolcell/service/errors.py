"""Turns a script's failure into an error that tells its author what to do next."""

import re

from toolcell.broker import Entry, Journal, over_limit
from toolcell.broker.door import NEEDS_RESULT
from toolcell.catalog import Catalog
from toolcell.catalog.shapes import shape
from toolcell.contract import Error
from toolcell.engines.base import Failure
from toolcell.limits import Limits

_MESSAGE, _HINT = 1000, 1200
_MISREAD = ("KeyError", "TypeError", "AttributeError", "IndexError")
_UNDEFINED = re.compile(r"name '(\w{1,100})' is not defined")
_NO_FILES = ("FileNotFoundError", "PermissionError", "EOFError")


def clip(text: str, most: int) -> str:
    text = text[: most + 1].encode("utf-8", "replace").decode()
    return text if len(text) <= most else text[: most - 1] + "…"


def _received(journal: Journal) -> list[Entry]:
    """Latest first."""
    answered = [entry for entry in journal.entries if entry.order is not None]
    return sorted(answered, key=lambda entry: -(entry.order or 0))


def _shapes(journal: Journal) -> str | None:
    latest: dict[str, Entry] = {}
    for entry in _received(journal):
        if entry.call and entry.call.status == "ok" and not entry.error and len(latest) < 3:
            latest.setdefault(f"{entry.call.server}.{entry.call.tool}", entry)
    return "\n".join(_shape_line(name, entry) for name, entry in latest.items()) or None


def _shape_line(name: str, entry: Entry) -> str:
    if entry.paged:
        return f"paginate({name}) gave {shape(entry.items())}"
    return f"{name} returned {shape(entry.value)}"


def _hint(failure: Failure, journal: Journal, catalog: Catalog) -> str | None:
    if failure.exception == "NameError" and (name := _UNDEFINED.search(failure.message)):
        near = catalog.nearest(name[1])
        return near and f"Did you mean {near}?"
    if "'coroutine' object" in failure.message:
        return "Put await before the call to your async function."
    if failure.exception in _MISREAD:
        return _shapes(journal)
    if failure.exception in _NO_FILES:
        return "The sandbox has no files and no input. Use tools and `inputs`."
    if failure.exception == "ModuleNotFoundError":
        return "Only the standard library is here, and nothing can be installed."
    return None


def _tool_error(failure: Failure, journal: Journal, line: int | None) -> Error:
    # Only the broker's own record makes an error a denial, whatever the script raised.
    for entry in _received(journal):
        if entry.error == failure.exception and entry.message[:200] in failure.message:
            message = entry.message
            if entry.call and entry.call.tool not in message:
                message = f"{entry.call.server}.{entry.call.tool}: {message}"
            return Error(
                "denied" if entry.error == "ToolDenied" else "tool",
                clip(message, _MESSAGE),
                line or entry.line,
                hint=entry.hint and clip(entry.hint, _HINT),
            )
    return Error("tool", clip(failure.message, _MESSAGE), line)


def explain(failure: Failure, journal: Journal, catalog: Catalog, limits: Limits) -> Error:
    """What a guest says of its failure is cut to size, and believed no further."""
    line = failure.line if failure.line and 0 < failure.line <= len(journal.code) + 1 else None
    if failure.kind == "limit":
        return over_limit(failure.limit or "memory", limits, line)
    if failure.exception in ("ToolError", "ToolDenied"):
        return _tool_error(failure, journal, line)
    message = clip(failure.message, _MESSAGE)
    planned = any(entry.planned is not None for entry in _received(journal))
    if planned and failure.exception in _MISREAD and "str" in message:
        hint = "Apply the dry run, or change the script so that it does not read that result."
        return Error("unsupported", f"{NEEDS_RESULT} ({message})", line, hint=hint)
    advice = failure.hint or _hint(failure, journal, catalog)
    return Error(failure.kind, message, line, hint=advice and clip(advice, _HINT))
