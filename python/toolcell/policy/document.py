"""The keys of a policy file, and how to read a file into them with errors that name the key.

The loader and the published JSON Schema both come from these tables.
"""

import re
import tomllib
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, field

from toolcell.contract import EngineName, Mode
from toolcell.limits import MIB, show_size
from toolcell.policy.errors import Key, Mistake, quoted, suggest

Results = Literal["auto", "text"]
Action = Literal["allow", "approve", "deny"]
Glob = Annotated[str, Meta(min_length=1, max_length=256)]
Text = Annotated[str, Meta(min_length=1)]
Source = Annotated[
    str, Meta(description="session, tenant, subject, idempotency_key or claims.NAME")
]

MAX_FILE = 1 * MIB
FENCE_HINT = "; remove the ``` lines around it"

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


def _says(description: str) -> Meta:
    return Meta(description=description)


class Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ToolTable(Table, frozen=True):
    """Rules for the tools that match a name or glob. All that match apply; the strictest wins."""

    approval: Annotated[
        bool | Literal["user"] | None,
        _says('Pause for an approver. Default for writes. "user" lets an MCP user confirm too.'),
    ] = None
    max_calls: Annotated[
        Annotated[int, Meta(ge=0)] | None, _says("Calls in one run, over all matching tools.")
    ] = None
    quota: Annotated[str | None, _says('Calls for each tenant, such as "100/day".')] = None
    arguments: Annotated[
        dict[str, dict[str, Any]], _says("A JSON Schema for each constrained argument.")
    ] = {}
    bind_arguments: Annotated[dict[str, Source], _says("Arguments that the host sets.")] = {}
    results: Annotated[Results | None, _says('"text" never parses text as JSON.')] = None


class OAuthTable(Table, frozen=True):
    """OAuth client credentials for a server."""

    issuer: Annotated[Text, _says("The authorization server; the secret goes nowhere else.")]
    client_id: Text
    client_secret: Text
    scope: Annotated[str | None, _says("Scopes to ask for, separated by spaces.")] = None
    resource: Annotated[str | None, _says("The token's audience, if not the server's url.")] = None
    allow_insecure_http: Annotated[bool, _says("Allow http:// beyond loopback.")] = False


class ServerTable(Table, frozen=True):
    """An MCP server, reached by `url` or started by `command`."""

    url: Annotated[Text | None, _says("The server's http(s) address.")] = None
    command: Annotated[tuple[str, ...] | None, _says("A program and its arguments.")] = None
    env: Annotated[dict[str, str], _says("Environment variables for the command.")] = {}
    cwd: Annotated[Text | None, _says("The command's folder. Default: this file's.")] = None
    transport: Annotated[
        Literal["stdio", "http", "sse"] | None, _says("Default for a url: streamable HTTP.")
    ] = None
    protocol: Annotated[
        Literal["auto", "legacy"], _says('"legacy" skips the discovery probe, for old servers.')
    ] = "auto"
    results: Annotated[Results, _says('"text" never parses text as JSON.')] = "auto"
    headers: Annotated[dict[str, str], _says("HTTP headers for every request.")] = {}
    oauth: OAuthTable | None = None
    read: Annotated[tuple[Glob, ...], _says("Tools that only read: names or globs.")] = ()
    write: Annotated[tuple[Glob, ...], _says("Tools that change things. Wins over read.")] = ()
    bind_headers: Annotated[dict[str, Source], _says("Headers that the host sets.")] = {}
    bind_arguments: Annotated[dict[str, Source], _says("Arguments that the host sets.")] = {}
    unbound: Annotated[
        tuple[Glob, ...], _says("Tools that are offered although they lack a bound parameter.")
    ] = ()
    tools: Annotated[dict[Glob, ToolTable], _says("Rules, by tool name or glob.")] = {}


class ClientTable(Table, frozen=True):
    """Tools that a caller of the model bridge brings and runs itself."""

    script: Annotated[tuple[Glob, ...], _says("Callable from scripts, as server client.")] = ("*",)
    direct: Annotated[tuple[Glob, ...], _says("Shown to the model as is. Wins over script.")] = ()


class Flow(Table, frozen=True):
    """Once `from` was called in a session, calls to `to` get `action`."""

    source: Annotated[Glob, _says("A server[.tool] glob.")] = field(name="from")
    to: Annotated[Glob, _says("A server[.tool] glob.")]
    action: Literal["approve", "deny"]


class CaseGrant(Table, frozen=True):
    """Who makes a test's call."""

    tenant: str | None = None
    subject: str | None = None
    claims: dict[str, Any] = {}


class Case(Table, frozen=True):
    """A call and the decision that `toolcell check` must find for it."""

    call: Annotated[Glob, _says("server.tool")]
    expect: Action
    arguments: dict[str, Any] = {}
    mode: Mode = "write"
    after: Annotated[tuple[Glob, ...], _says("Calls made earlier in the same run.")] = ()
    grant: CaseGrant | None = None
    reason: Annotated[Text | None, _says("Text that the decision's reason must contain.")] = None


class Document(Table, frozen=True):
    """What scripts may do. Whatever is not listed is denied."""

    version: Literal[1] = 1
    engine: Annotated[EngineName, _says("The sandbox, unless a request names one.")] = "wasm"
    imports: Annotated[
        tuple[Text, ...] | None, _says("The only modules that a script may import.")
    ] = None
    skills: Annotated[Text | None, _says("A folder of reviewed scripts.")] = None
    record: Annotated[
        Literal["audit", "full"], _says('"full" also keeps tool results, for replay.')
    ] = "audit"
    redact: Annotated[tuple[Glob, ...], _says("More argument names to hide in records.")] = ()
    approval_ttl: Annotated[float | str, _says("How long a call waits for an approver.")] = "24h"
    max_parallel: Annotated[
        int, Meta(ge=1, le=1024, description="Tool calls in flight in one run.")
    ] = 16
    limits: Annotated[dict[str, Any], _says("Ceilings; a request may only lower them.")] = {}
    servers: dict[str, ServerTable] = {}
    client: ClientTable = ClientTable()
    flows: tuple[Flow, ...] = ()
    tests: tuple[Case, ...] = ()


T = TypeVar("T", bound=Table)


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
