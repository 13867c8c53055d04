"""Rules for what a reply's value does not show: lost content, an unmarked error, a text format.

Each rule is a guess from spelling, so it gives only a warning or a hint, and never changes a value.
The rules for pages are in `catalog/pages.py`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

# Copies.

_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])")
_WORD = re.compile(r"[^\W_]+")
_SPACE = re.compile(r"[ ,]")
_SLICE = 128 * 1024
# Serialisers differ in these: `None` for `null`, or `1.0` for `1`.
_NEUTRAL_WORDS = frozenset({"0", "none", "null"})


def _words(data: bytes) -> set[str]:
    """Reads a slice at a time, so that a thread which runs this lets the event loop run."""
    text, start, found = data.decode(), 0, set[str]()
    while start < len(text):
        end = space.end() if (space := _SPACE.search(text, start + _SLICE)) else len(text)
        plain = _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else " ", text[start:end])
        found.update(_WORD.findall(plain.casefold()))
        start = end
    return found


def is_copy(texts: Iterable[bytes], structured: bytes) -> bool:
    """Whether every word and number in `texts` is in `structured`, whatever their layout."""
    joined = b",".join(texts)
    if joined.translate(None, b" \n") in structured.translate(None, b" \n"):
        return True
    return _words(joined) - _NEUTRAL_WORDS <= _words(structured)


# Errors in text. Each pattern matches at the start, after any marks such as `#`, `[` or an emoji.

_REASONS = (
    "bad request|unauthori[sz]ed|forbidden|not found|method not allowed|too many requests"
    "|unprocessable (?:entity|content)|internal server error|bad gateway|service unavailable"
    "|gateway time-?out|(?:access|permission) denied|bad credentials|rate limit(?:ed| exceeded)"
)
_NOT_A_FAILURE = r"(?!\s*(?:none\b|null\b|0\s*$|-?\d+\.\d))"
_ERROR_OPENINGS = (
    rf"(?:error|fatal|exception|failed|failure)\**(?:\s*[:\]!]|\s+-\s|\s*\n|\.?$){_NOT_A_FAILURE}",
    r"(?:mcp |http )?error (?:code:? )?\(?-?\d{3,5}\b(?!-)",
    r"error (?!(?:handl|report|logg|track|monitor|check)ing)(?:\w+ing|while|during|when|from)\b",
    r"(?:an? )?(?:\w+ )?(?:error|exception) (?:has )?occurred",
    r"(?-i:[\w.]*[a-zA-Z](?:Error|Exception))[:(]",
    rf"(?!no )(?:\w+ ){{1,3}}error(?: \(\w+\))?:{_NOT_A_FAILURE}",
    r"traceback \(most recent call last\)",
    rf"(?:http(?:/[\d.]+)? )?[45]\d\d:? (?:{_REASONS})",
    r"http [45]\d\d\b",
)
# A document or a message can also open so, so these count only in a short text.
_SHORT_ERROR_OPENINGS = (
    rf"(?:{_REASONS})(?:\s*[:.!(]|$)",
    r"(?:failed to|unable to|could not|couldn't|no such) \w",
    r"invalid (?:api key|token|arguments?|parameters?|input|request|credentials|\w* ?id)\b",
    r"(?!no |\d)(?:\S+ ){1,4}(?:failed|not found|does not exist)(?:\s*[:.!(]|$| with\b)",
)
_SHORT = 300
_MARKS = re.compile(r"[\W_]{0,12}")
_ERROR = re.compile("|".join(_ERROR_OPENINGS), re.IGNORECASE)
_SHORT_ERROR = re.compile("|".join(_SHORT_ERROR_OPENINGS), re.IGNORECASE)
_LOG_LINE = re.compile(r"^\W?(?:ERROR|WARN|WARNING|INFO|DEBUG|FATAL)\b", re.MULTILINE)


def text_is_error(text: str) -> bool:
    """Whether this text, or the start of a longer one, reads as an error message."""
    marks = _MARKS.match(text := text.strip())
    if marks is None or {*marks[0]} & {*"{\"'"} or len(_LOG_LINE.findall(text)) > 1:
        return False
    opening = text[marks.end() :][: _SHORT + 1]
    return bool(_ERROR.match(opening) or (len(opening) <= _SHORT and _SHORT_ERROR.match(opening)))


# Errors in an object. Keys are compared without case or separators.


def _keys(names: str) -> frozenset[str]:
    return frozenset(names.replace("_", "").split())


_ERROR_KEYS = _keys(
    "error errors err error_message error_messages error_msg error_description error_code err_code"
    " is_error has_error exception fault"
)
_SUCCESS_KEYS = _keys("ok success succeeded successful is_success")
_STATUS_KEYS = _keys("status state result outcome")
_TYPE_KEYS = _keys("object type kind")
_CODE_KEYS = _keys("status status_code http_status code")
_MESSAGE_KEYS = _keys("message msg detail reason result content text output body")
_FAILED = frozenset({"error", "errored", "fail", "failed", "failure"})
_NO_ERROR = frozenset({"", "0", "none", "null", "false", "ok", "success", "no error"})
# An object with one of these, or with many keys of its own, is a stored thing or a log row. If it
# holds an error, that is its data.
_RECORD_KEYS = _keys("id uuid gid level severity created_at")
_ENVELOPE_KEYS = (
    _keys("title details data hint request_id trace_id timestamp path instance documentation_url")
    | _ERROR_KEYS
    | _SUCCESS_KEYS
    | _STATUS_KEYS
    | _TYPE_KEYS
    | _CODE_KEYS
    | _MESSAGE_KEYS
)
_MAX_OWN_KEYS = 3
_MAX_ERROR_SIZE = 64 * 1024
_SEPARATORS = re.compile(r"[-_ ]")


def _word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _is_error_code(value: object) -> bool:
    """An HTTP status of failure, or a JSON-RPC error code."""
    return re.fullmatch(r"[45]\d\d|-32\d\d\d", str(value)) is not None


def _holds_error(key: str, value: Any) -> bool:
    if type(value) in (int, float):  # Otherwise a count, or a margin of error.
        return bool(value) if key.endswith("code") else key == "error" and _is_error_code(value)
    parts = value.values() if isinstance(value, dict) else [value]
    return any(part and _word(part) not in _NO_ERROR for part in parts)


def _says_it_failed(key: str, value: Any) -> bool:
    return (
        (key in _ERROR_KEYS and _holds_error(key, value))
        or (key in _SUCCESS_KEYS and (value is False or _word(value) == "false"))
        or (key in _STATUS_KEYS and _word(value) in _FAILED)
    )


def _describes_error(key: str, value: Any, has_message: bool) -> bool:
    return (
        (key in _TYPE_KEYS and _word(value) == "error")
        or (key in _CODE_KEYS and has_message and _is_error_code(value))
        or (key in _MESSAGE_KEYS and isinstance(value, str) and text_is_error(value[:4000]))
    )


def json_is_error(value: bytes, arguments: Mapping[str, Any], *, write: bool) -> bool:
    """Whether this object, or a list of only this object, reads as an error.

    What it repeats from the call's `arguments` does not count.
    """
    try:
        found = msgspec.json.decode(value) if len(value) <= _MAX_ERROR_SIZE else None
    except (msgspec.DecodeError, RecursionError):
        return False
    most_own_keys = _MAX_OWN_KEYS
    if isinstance(found, list) and len(found) == 1:
        found, most_own_keys = found[0], 0
    if not isinstance(found, dict):
        return False
    fields = {
        _SEPARATORS.sub("", key.lower()): each
        for key, each in found.items()
        if each is not None and arguments.get(key) != each
    }
    keys = {_SEPARATORS.sub("", key.lower()) for key in found}
    is_record = "jsonrpc" not in keys and (
        bool(keys & _RECORD_KEYS) or len(keys - _ENVELOPE_KEYS) > most_own_keys
    )
    # The thing that a write answers with is the one that it made, so that must not have failed.
    if (write or not is_record) and any(_says_it_failed(*field) for field in fields.items()):
        return True
    has_message = not keys.isdisjoint({"message", "msg", "detail", "reason", "title"})
    return not is_record and any(_describes_error(*field, has_message) for field in fields.items())


def is_about_errors(tool: str) -> bool:
    """Whether a tool's name says that errors are the data that it gives."""
    return re.search(r"(?i)error|exception|failure", tool) is not None


# Text that holds data. Each pattern matches at the start.

PYTHON_LITERAL = "a Python literal"
_FORMATS = {
    # Brackets and numbers, then what JSON lacks; or a tuple; or a number as a key.
    PYTHON_LITERAL: r"""\s*[\[({][-\s\[({\d.,:]*(?:'|(?:True|False|None)\b)"""
    r"""|[\[\s]*\(-?\d+,|\s*\{\s*\d+\s*:""",
    "JSON lines": r"\s*\{.*\}[ \r]*\n\s*\{",
    "JSON inside other text": r"""(?s:.*?)(?:```json|[:\n]\s*(?:\[\s*)?\{\s*")""",
}


def text_format(text: str) -> str | None:
    """The format of the data in a text that is not JSON, from its first characters."""
    return next((name for name, start in _FORMATS.items() if re.match(start, text[:2000])), None)
