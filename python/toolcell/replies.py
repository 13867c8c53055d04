"""What a reply does not say outright: lost content, an unmarked error, a text format, more pages.

Each rule is a guess from spelling, so it gives only a warning, a hint or a next page.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw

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
_NOT_A_FAILURE = r"(?!\s*(?:none\b|null\b|0\s*(?:[,.;)]|$)|-?\d+\.\d|\d+ ?%))"
_ERROR_OPENINGS = (
    rf"(?:error|fatal|exception|failed|failure)\**(?:\s*[:\]!>]|\s+-\s|\s*\n|\.?$){_NOT_A_FAILURE}",
    r"(?:mcp |http )?error (?:code:? )?\(?-?\d{3,5}\b(?!-)",
    r"error (?!(?:handl|report|logg|track|monitor|check)ing)(?:\w+ing|while|during|when|from)\b",
    r"error(?: (?:in|at) [^:\n]{1,60}| ?[(\[]\w+[)\]]):",
    r"(?-i:E(?:NOENT|ACCES|PERM|EXIST|ISDIR|NOTDIR|CONN[A-Z]+|TIMEDOUT|NOTFOUND|PIPE)):",
    r"(?:an? )?(?:\w+ )?(?:error|exception) (?:has )?occurred",
    r"(?-i:[\w.]*[a-zA-Z](?:Error|Exception))[:(]",
    rf"(?!no )(?:\w+ ){{1,3}}error(?: \(\w+\))?:{_NOT_A_FAILURE}",
    r"traceback \(most recent call last\)",
    rf"(?:http(?:/[\d.]+)? )?[45]\d\d:? (?:{_REASONS})",
    r"http [45]\d\d\b",
)
# A document or a message can also open so, so these count only in a short text, or before a colon.
_SHORT_ERROR_OPENINGS = (
    rf"(?:{_REASONS})(?:\s*[:.!(]|$)",
    r"(?:failed to|unable to|could not|couldn't|no such|missing required) \w",
    r"invalid (?:api key|token|arguments?|parameters?|input|request|credentials|\w* ?id)\b",
    r"(?!\d)(?:(?!(?:no|none|nothing|0) )\S+ ){1,4}(?:failed|not found|does not exist)"
    rf"(?:\s*[:.!(]|$| with\b){_NOT_A_FAILURE}",
)
_SHORT = 300
_FIRST_CLAUSE = re.compile(r"(?:[^:.\n]|\.\S){1,120}:\s")
_MARKS = re.compile(r"[\W_]{0,12}")
_ERROR = re.compile("|".join(_ERROR_OPENINGS), re.IGNORECASE)
_SHORT_ERROR = re.compile("|".join(_SHORT_ERROR_OPENINGS), re.IGNORECASE)
_OF_THE_SERVER = re.compile(
    r"(?i)rate.?limit|too many|quota|time.?out|timed out|unavailable|try again|connect|internal"
    r"|unauthori[sz]ed|forbidden|denied|expired|\b(?:40[13]|429|5\d\d)\b"
)
_OF_AN_ARGUMENT = re.compile(r"(?i)offset|cursor|iterator|invalid|malformed|\b(?:400|422)\b")
_LOG_LINE = re.compile(r"^\W?(?:ERROR|WARN|WARNING|INFO|DEBUG|FATAL)\b", re.MULTILINE)


def text_is_error(text: str) -> bool:
    """Whether this text, or the start of a longer one, reads as an error message."""
    marks = _MARKS.match(text := text.strip())
    if marks is None or {*marks[0]} & {*"{\"'"} or len(_LOG_LINE.findall(text)) > 1:
        return False
    opening = text[marks.end() :][: _SHORT + 1]
    is_short = len(opening) <= _SHORT or _FIRST_CLAUSE.match(opening)
    return bool(_ERROR.match(opening) or (is_short and _SHORT_ERROR.match(opening)))


def cause_of(error: str) -> Literal["server", "argument", "unknown"]:
    """What an error message blames: the server or the access to it, or an argument."""
    if _OF_THE_SERVER.search(error):
        return "server"
    return "argument" if _OF_AN_ARGUMENT.search(error) else "unknown"


# Errors in an object. Keys are compared without case or separators.


def _keys(names: str) -> frozenset[str]:
    return frozenset(names.replace("_", "").split())


_ERROR_KEYS = _keys(
    "error errors err error_message error_messages error_msg error_description error_code err_code"
    " is_error has_error exception fault user_errors"
)
_SUCCESS_KEYS = _keys("ok success succeeded successful is_success")
_STATUS_KEYS = _keys("status state result outcome")
_TYPE_KEYS = _keys("object type kind")
_CODE_KEYS = _keys("status status_code http_status code")
_MESSAGE_KEYS = _keys("message msg detail reason")
_CONTENT_KEYS = _keys("result content text output body")
_WRAPPER_KEYS = _keys("result data response body")
_FAILED = frozenset({"error", "errored", "fail", "failed", "failure"})
_NO_ERROR = frozenset({"", "0", "200", "none", "null", "false", "ok", "success", "no error"})
# An object with one of these, or with many keys of its own, is a stored thing or a log row. If it
# holds an error, that is its data.
_RECORD_KEYS = _keys("id uuid gid level severity created_at")
_ENVELOPE_KEYS = (
    _keys("title details hint request_id trace_id timestamp path instance documentation_url")
    | _ERROR_KEYS
    | _SUCCESS_KEYS
    | _STATUS_KEYS
    | _TYPE_KEYS
    | _CODE_KEYS
    | _MESSAGE_KEYS
    | _CONTENT_KEYS
    | _WRAPPER_KEYS
)
_MAX_OWN_KEYS = 3
_MAX_ERROR_SIZE = 64 * 1024
_SEPARATORS = re.compile(r"[-_ ]")
_PYTHON_TOKEN = re.compile(r"""'((?:[^'\\]|\\.)*+)'|"(?:[^"\\]|\\.)*+"|True|False|None""")


def _word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _is_error_code(value: object) -> bool:
    """An HTTP status of failure, or a JSON-RPC error code."""
    return re.fullmatch(r"[45]\d\d|-32\d\d\d", str(value)) is not None


def _holds_error(key: str, value: Any) -> bool:
    if type(value) in (int, float):  # Otherwise a count, or a margin of error.
        if key.endswith("code"):
            return value not in (0, 200)
        return key == "error" and _is_error_code(value)
    if isinstance(value, dict) and _word(value.get("code")) in ("ok", "success"):
        return False
    parts = value.values() if isinstance(value, dict) else [value]
    return any(part and _word(part) not in _NO_ERROR for part in parts)


def _is_error_message(value: Any) -> bool:
    if isinstance(value, list):  # As FastAPI reports wrong arguments.
        return any(isinstance(each, dict) and each.keys() >= {"loc", "msg"} for each in value[:1])
    return isinstance(value, str) and text_is_error(value[:4000])


def _object_is_error(found: Any, arguments: Mapping[str, Any], write: bool, depth: int = 0) -> bool:
    most_own_keys = 0 if depth and not write else _MAX_OWN_KEYS
    if isinstance(found, list) and len(found) == 1:
        found, most_own_keys = found[0], 0
    if not isinstance(found, dict) or depth > 3:
        return False
    keys = {_SEPARATORS.sub("", key.lower()) for key in found}
    fields = {
        _SEPARATORS.sub("", key.lower()): each
        for key, each in found.items()
        if each is not None and arguments.get(key) != each
    }

    def values(names: frozenset[str]) -> list[Any]:
        return [fields[key] for key in names & fields.keys()]

    has_error = any(_holds_error(key, fields[key]) for key in _ERROR_KEYS & fields.keys())
    is_not_ok = any(each is False or _word(each) == "false" for each in values(_SUCCESS_KEYS))
    has_failed = any(_word(each) in _FAILED for each in values(_STATUS_KEYS))
    own_keys = keys - _ENVELOPE_KEYS
    is_record = "jsonrpc" not in keys and not keys.isdisjoint(_RECORD_KEYS)
    # The thing that a write answers with is the one that it made, so that must not have failed.
    if (write and (has_error or is_not_ok or has_failed)) or fields.get("object") == "error":
        return True
    if is_record or len(own_keys) > most_own_keys:
        return not is_record and has_error and is_not_ok
    has_message = not keys.isdisjoint({*_MESSAGE_KEYS, "title"})
    texts = values(_MESSAGE_KEYS if own_keys else _MESSAGE_KEYS | _CONTENT_KEYS)
    inner = [*fields.values()] if write and len(found) == 1 else values(_WRAPPER_KEYS)
    return (
        has_error
        or is_not_ok
        or (has_failed and (has_message or not own_keys))
        or any(_word(each) == "error" for each in values(_TYPE_KEYS))
        or (has_message and any(map(_is_error_code, values(_CODE_KEYS))))
        or any(map(_is_error_message, texts))
        or any(
            isinstance(each, dict) and _object_is_error(each, arguments, write, depth + 1)
            for each in inner
        )
    )


def _as_json(token: re.Match[str]) -> str:
    if token[1] is not None:
        return msgspec.json.encode(token[1]).decode()
    return {"True": "true", "False": "false", "None": "null"}.get(token[0], token[0])


def is_error(value: bytes, arguments: Mapping[str, Any], *, write: bool) -> bool:
    """Whether this JSON reads as an error: a message, an object, or a list of only that object.

    What it repeats from the call's `arguments` does not count.
    """
    try:
        found = msgspec.json.decode(value) if len(value) <= _MAX_ERROR_SIZE else None
        if isinstance(found, str):
            if text_is_error(found):
                return True
            # JSON that was kept as text, or a Python literal.
            found = msgspec.json.decode(_PYTHON_TOKEN.sub(_as_json, found[:4000]))
    except (msgspec.DecodeError, RecursionError):
        return False
    return _object_is_error(found, arguments, write)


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


# Pages. Results are opened as `msgspec.Raw`, so items are skipped over and never rebuilt.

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
    " max_score returned returned_count showing shown jql q search search_term filter message"
    " order_by sort_by"
)
_AMOUNTS = re.compile(
    r"(?i)price|amount|cost|total|quantity|qty|sku|(?<!ac)count$|value|revenue|sum$|hours"
)
_NUMBERING = re.compile(r"(?i)(?:id|number|index|rank|position)$")
_PAGE_LINK = re.compile(r"(?i)[?&][^=&]{0,40}(?:page|cursor|offset|after|start|skip|token)")
_NEXT_OBJECT = re.compile(rb",\s{0,16}\{")
_META_PREFIX = re.compile(r"^.*[/.:]|^[xX]-")
_ITEMS = "items results data records rows nodes edges values value entries hits content"
_EXTRAS = "errors warnings messages links included facets columns fields filters sort"


def _case_styles(snake: str) -> set[str]:
    pascal = snake.title().replace("_", "")
    return {snake, pascal, pascal[0].lower() + pascal[1:], snake.replace("_", "-"), pascal.lower()}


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
_PAGE_KEYS = {*_ROLE_OF, *_PARTIAL_ROLE_OF, *_ranks(_AROUND_ROWS), *_ranks(_EXTRAS)}
ITEM_KEYS = _ranks(_ITEMS)
_EXTRA_KEYS = _ranks(_EXTRAS)
_ROWS_IF_ALONE = _ranks("messages links")
_POSITION_KEYS = _ranks("skip offset limit page per_page page_size start_at max_results")


def may_hold_paging(name: str) -> bool:
    """Whether an object of this name holds keys about paging, as `page_info` does."""
    return name in _ROLE_OF and _ROLE_OF[name][1] in _CONTAINERS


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
            top = {_META_PREFIX.sub("", key[-200:]): raw for key, raw in members(meta).items()}
            inner = read_metadata([members(raw) for raw in top.values() if is_object(raw)][:8])
            sure = {role: inner[role] for role in ("cursor", "more") if role in inner}
            return sure | read_metadata([top])
    return {}


def split_list(result: bytes) -> tuple[Raw | bytes, dict[str, Any]]:
    """An array's items, and what a last element such as `{"nextCursor": ...}` says of paging."""
    start = max((m.start() for m in _NEXT_OBJECT.finditer(result, len(result) - 2000)), default=0)
    try:
        last = members(result[start + 1 : -1]) if start else {}
    except UNREADABLE:
        return result, {}
    metadata = read_metadata([last]) if _PAGE_KEYS.issuperset(last) else {}
    if metadata.keys().isdisjoint({"cursor", "more"}):
        return result, {}
    rest = elements(items := result[:start] + b"]")
    if len(rest) == 1 and is_object(rest[0]) and is_page(bytes(rest[0])):
        rest = [*lists_of(unwrap(members(rest[0]))[-1], extras=False).values()]
    return (rest[0] if len(rest) == 1 and is_list(rest[0]) else items), metadata


def is_page(result: bytes) -> bool:
    """Whether this is a list of objects or an envelope around a list, rather than one item."""
    if not result.startswith(b"{"):
        return re.match(rb"\[\s*[{\]]", result) is not None
    try:
        levels = unwrap(members(result))
        has_next = not read_metadata(levels).keys().isdisjoint({"cursor", "more"})
    except UNREADABLE:
        return True  # Reading it as a page then reports the problem.
    lists = lists_of(levels[-1])
    keys = {key for level in levels for key, raw in level.items() if not is_object(raw)}
    return has_next or (bool(lists) and _PAGE_KEYS.issuperset(keys - lists.keys()))


def tells_of_next_page(metadata: Mapping[str, Any]) -> bool:
    """Whether there is a link to another page, or this is the first of several pages."""
    link, page = metadata.get("link"), whole_number(metadata.get("page"))
    if isinstance(link, str) and _PAGE_LINK.search(link[:2000]):
        return True
    return page in (0, 1) and (whole_number(metadata.get("pages")) or 0) > 1


def is_cut(levels: list[Members]) -> bool:
    """Whether a result says that it was cut short, or gives a link to the rest."""
    cut = read_metadata(levels, _PARTIAL_ROLE_OF).get("cut")
    return cut is True or (isinstance(cut, str) and "/" in cut)


def stated_total(levels: list[Members], *, has_paging: bool) -> int | None:
    """How many rows a result says that there are in all, if that is more than it holds."""
    lists = lists_of(levels[-1], extras=False) or {
        key: raw for key, raw in lists_of(levels[-1]).items() if key in _ROWS_IF_ALONE
    }
    own = {style: (0, "total") for key in [*lists][:4] for style in _totals_of(key)}
    metadata = read_metadata(levels, own | _PARTIAL_ROLE_OF)
    stated = metadata.get("total", metadata.get("vague"))
    # Elasticsearch wraps its count in an object.
    total = whole_number(stated.get("value") if isinstance(stated, dict) else stated)
    if isinstance(stated, float) or not total or not 0 < sum(map(count, lists.values())) < total:
        return None
    others = [key for key in levels[-1] if key not in lists and key not in own]
    outer = [key for level in levels[:-1] for key, raw in level.items() if not is_object(raw)]
    is_envelope = _PAGE_KEYS.issuperset([*others, *outer])
    has_paging = has_paging or not _POSITION_KEYS.keys().isdisjoint(others)
    first = elements(rows := max(lists.values(), key=len))[0]
    if not has_paging and _adds_up_to(rows, total):
        return None
    if "total" in metadata:
        return total if is_envelope or is_object(first) else None
    if is_object(first):
        has_amounts = any(_AMOUNTS.search(key[:80]) for key in members(first))
    else:
        has_amounts = memoryview(first)[0] != ord('"')
    return total if is_envelope and (has_paging or not has_amounts) else None


def _adds_up_to(rows: Raw, total: int) -> bool:
    """Whether `total` is the sum of a column."""
    sums: Counter[str] = Counter()
    for row in msgspec.json.decode(rows) if len(rows) <= _MAX_METADATA else ():
        if isinstance(row, dict):
            sums.update({key: value for key, value in row.items() if type(value) is int})
    return any(each == total and not _NUMBERING.search(key) for key, each in sums.items())


def _totals_of(key: str) -> set[str]:
    """As `total_issues` beside the list `issues`."""
    return {f"total_{key}", f"total-{key}", f"total{key[:1].upper()}{key[1:]}", f"Total{key}"}
