"""From a file to typed tables, with errors that name the key."""

import re
import tomllib
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from toolcell.limits import MIB, show_size
from toolcell.policy.document import Document, Table
from toolcell.policy.errors import Key, Mistake, quoted, suggest

MAX_FILE = 1 * MIB
FENCE_HINT = "; remove the ``` lines around it"

T = TypeVar("T", bound=Table)

_NOUNS = {
    str: "text in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    tuple: "a list",
    dict: "a table",
}

# Other tools' words for our keys, which no spelling distance would find.
_HINTS = {
    "args": 'put the arguments in the command: command = ["program", "argument"]',
    "type": 'did you mean "transport"?',
    "mcpServers": 'did you mean "servers"?',
    "allow": 'list the tools under "read" or "write"',
    "deny": "whatever is not listed under read or write is denied",
}


def read_text(path: Path, most: int = MAX_FILE) -> str:
    try:
        if path.stat().st_size > most:
            raise Mistake((), f"is larger than {show_size(most)}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Mistake((), f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Mistake((), "is not UTF-8 text; save it as UTF-8") from None


def parse_toml(text: str) -> dict[str, Any]:
    if len(text) > MAX_FILE:
        raise Mistake((), f"is larger than {show_size(MAX_FILE)}")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise Mistake((), f"is not valid TOML: {error}{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, error: str) -> str:
    if text.lstrip().startswith("```"):
        return FENCE_HINT
    if text.lstrip().startswith("{"):
        return "; `toolcell init` drafts a policy from an mcpServers JSON file"
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[“”‘’]", line):
        return "; use straight quotes"
    if odd := re.search(r"[^\S \t\r]|[\u200b\ufeff]", line):
        return f"; the line has an invisible character, U+{ord(odd[0]):04X}"
    if "\\" in line:
        return "; put text with backslashes in 'single quotes'"
    if re.match(r"\s*\[[^\"'=]*[*?]", line):
        return '; put a glob in quotes, as in [servers.NAME.tools."get_*"]'
    return ""


def read_table(data: dict[str, Any], table: type[T]) -> T:
    """`data` as a `table`. Raises Mistake."""
    _check(data, table, ())
    return msgspec.convert(data, table)


@cache
def keys_of(table: type[Table]) -> dict[str, msgspec.structs.FieldInfo]:
    return {each.encode_name: each for each in msgspec.structs.fields(table)}


def _choices(kind: Any) -> list[Any]:
    """The alternatives of a type, less annotations and None, which TOML cannot spell."""
    if get_origin(kind) is Annotated:
        return _choices(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [choice for each in get_args(kind) for choice in _choices(each)]
    return [] if kind is NoneType else [kind]


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Table)


def _noun(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(msgspec.json.encode(each).decode() for each in get_args(kind))
    return "a table" if _is_table(kind) else _NOUNS.get(get_origin(kind) or kind, "a date or time")


def _check(value: Any, kind: Any, key: Key) -> None:
    """Walk beside msgspec, whose own errors leave out the keys of a dict and may quote a value."""
    choices = _choices(kind)
    first = choices[0]
    if _is_table(first) and isinstance(value, dict):
        _check_table(value, first, key)
    elif get_origin(first) is dict and isinstance(value, dict):
        names, items = get_args(first)
        for name, item in value.items():
            _check(name, names, (*key, name))
            _check(item, items, (*key, name))
    elif get_origin(first) is tuple and isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, get_args(first)[0], (*key, index))
    else:
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            if type(value) in choices:
                raise Mistake(key, str(error).lower().replace("`", "")) from None
            problem = "expected " + " or ".join(map(_noun, choices))
            if not any(type(value) in map(type, get_args(choice)) for choice in choices):
                problem += f", got {_noun(type(value))}"
            if get_origin(first) is tuple and isinstance(value, dict):
                problem += f"; write [[{key[-1]}]], with two brackets"
            raise Mistake(key, problem) from None


def _check_table(data: dict[str, Any], table: type[Table], key: Key) -> None:
    known = keys_of(table)
    for name, value in data.items():
        if name in known:
            _check(value, known[name].type, (*key, name))
        elif key and name in keys_of(Document):
            raise Mistake((*key, name), "unknown key here; move it above the file's first [table]")
        else:
            hint = f"; {_HINTS[name]}" if name in _HINTS else suggest(name, known)
            raise Mistake((*key, name), f"unknown key{hint}")
    for name, info in known.items():
        if info.required and name not in data:
            raise Mistake(key, f"needs the key {quoted(name)}")
