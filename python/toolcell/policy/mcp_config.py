"""Read the servers in an MCP client's settings, for `toolcell init`.

The clients are Claude Desktop, Claude Code, Cursor, VS Code, Codex, Zed, Continue, Gemini CLI and
those that copy their formats.
"""

import json
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from toolcell.policy.config_formats import parse_config
from toolcell.policy.config_variables import (
    Syntax,
    is_variable_name,
    looks_like_variable,
    translate,
)
from toolcell.policy.credentials import credential_spans, is_secret_setting
from toolcell.policy.document import ServerTable, read_text
from toolcell.policy.draft_servers import DraftServers as DraftServers
from toolcell.policy.draft_servers import ToolFilter
from toolcell.policy.errors import BadConfig, Key, dotted, in_file, quoted, suggest
from toolcell.policy.servers import TRANSPORT_HEADER, map_settings

MAX_SERVERS = 200

_CODEX, _ZED = ("mcp_servers",), ("context_servers",)
_PLACES = (("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp.servers",), _CODEX, _ZED)

_URL_KEYS = ("httpUrl", "url", "serverUrl")
_TRANSPORT_KEYS = ("type", "transport", "transportType")
_ENABLED_TOOLS = ("enabled_tools", "includeTools")
_DISABLED_TOOLS = ("disabled_tools", "excludeTools", "disabledTools")
_BEARER_KEYS = ("bearer_token", "apiKey")
_SHARED_KEYS = {*_URL_KEYS, *_TRANSPORT_KEYS, *_ENABLED_TOOLS, *_DISABLED_TOOLS, "command"}
_LOCAL_KEYS = {"args", "env", "env_vars", "cwd"}
_REMOTE_KEYS = {*_BEARER_KEYS, "bearer_token_env_var", "requestOptions"}
_REMOTE_KEYS |= {"headers", "http_headers", "env_http_headers"}
_IGNORED_KEYS = {"disabled", "enabled", "name", "description", "gallery", "version", "dev", "icon"}
_IGNORED_KEYS |= {"source", "faviconUrl", "required", "timeout", "connectionTimeout"}
_IGNORED_KEYS |= {"startup_timeout_sec", "startup_timeout_ms", "tool_timeout_sec"}
_HINTS = {
    "envFile": "; add its variables to env, as ${NAME}",
    **dict.fromkeys(("auth", "oauth", "scopes", "oauth_resource"), "; see the oauth key"),
}
_TRANSPORTS: dict[str, Literal["sse", "http"] | None] = {
    "": None,
    "stdio": None,
    "sse": "sse",
    "http": "http",
    "streamablehttp": "http",
}

_GEMINI_FOLDERS = {".gemini", ".qwen", "gemini-cli", "GeminiCli"}
_GEMINI_SERVER_KEYS = {"httpUrl", "includeTools", "excludeTools", "trust"}
_GEMINI_ALLOWED = (("mcp", "allowed"), ("allowMCPServers",))
_GEMINI_EXCLUDED = (("mcp", "excluded"), ("excludeMCPServers",))
_GEMINI_SETTINGS = (
    *_GEMINI_ALLOWED,
    *_GEMINI_EXCLUDED,
    ("security", "auth", "selectedType"),
    ("selectedAuthType",),
    ("contextFileName",),
)


def read_mcp_config(path: str | os.PathLike[str], *, folder: Path | None = None) -> DraftServers:
    """The servers in a client's file, for a policy to be saved in `folder`. Raises PolicyError."""
    file = Path(path)
    draft = DraftServers(folder)
    with in_file(file):
        data = parse_config(read_text(file), file.suffix)
        key, servers = _find_servers(data)
        if len(servers) > MAX_SERVERS:
            raise BadConfig(key, f"has more than {MAX_SERVERS} servers")
        entries = _entries(key, servers)
        syntax = _syntax(file.absolute(), data, key, [entry for _, _, entry in entries])
        tables, skipped = [], []
        for name, place, entry in entries:
            if reason := _reason_to_skip(data, name, place, entry):
                skipped.append(reason)
                continue
            config = _ServerConfig(entry, place, file.absolute(), syntax, draft)
            tables.append((name, table := config.table(), config.tool_filter()))
            draft.reserve(table)
        if not tables:
            raise BadConfig(key, f"has no server that is enabled and can be read: {skipped[0]}")
        draft.notes += skipped
        for name, table, tools in tables:
            draft.add(name, table, tools)
    return draft


def _at(data: Any, key: Key) -> Any:
    for step in key:
        data = data.get(step) if isinstance(data, dict) else None
    return data


def _find_servers(data: Any) -> tuple[Key, dict[str, Any] | list[Any]]:
    for key in _PLACES:
        if (found := _at(data, key)) and isinstance(found, dict | list):
            return key, found
    entries = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    if entries and all(isinstance(e, dict) and e.keys() & {"command", *_URL_KEYS} for e in entries):
        return (), data
    places = "mcpServers, servers, mcp_servers or context_servers"
    raise BadConfig((), f"has no servers; expected them under {places}")


def _entries(key: Key, servers: dict[str, Any] | list[Any]) -> list[tuple[str, Key, Any]]:
    """Each server's name, place and settings. Continue has a list, with the name in each item."""
    found = []
    for step, entry in servers.items() if isinstance(servers, dict) else enumerate(servers):
        if not isinstance(entry, dict):
            raise BadConfig((*key, step), "expected an object with command or url")
        name = step if isinstance(step, str) else entry.get("name")
        found.append((name if isinstance(name, str) else "tools", (*key, step), entry))
    return found


def _syntax(file: Path, data: Any, key: Key, entries: list[dict[str, Any]]) -> Syntax:
    if key in (_CODEX, _ZED) or isinstance(_at(data, key), list):
        return "none"
    # Gemini's file has the same form as Claude's, in which a bare `$` is text.
    is_gemini = (
        file.parent.name in _GEMINI_FOLDERS
        or file.name == "gemini-extension.json"
        or any(_at(data, setting) is not None for setting in _GEMINI_SETTINGS)
        or any(entry.keys() & _GEMINI_SERVER_KEYS for entry in entries)
    )
    return "bare" if is_gemini else "braces"


def _reason_to_skip(data: Any, name: str, place: Key, entry: dict[str, Any]) -> str | None:
    allowed, excluded = (
        [each for key in keys for each in _names(_at(data, key), key)]
        for keys in (_GEMINI_ALLOWED, _GEMINI_EXCLUDED)
    )
    turned_off = entry.get("disabled") is True or entry.get("enabled") is False
    if turned_off or name in excluded or (allowed and name not in allowed):
        return f"{quoted(name)} is disabled, and was left out"
    if any(entry.get(key) for key in ("command", *_URL_KEYS)):
        return None
    if "uses" in entry:
        uses = str(entry["uses"])
        # An address may hold a credential.
        block = quoted(uses) if re.fullmatch(r"(file://)?[\w./-]+(@[\w.]+)?", uses) else "a block"
        return (
            f"{dotted(place)} was left out: it uses {block}, which is defined elsewhere; "
            "run init on that block's own file, or add its command or url"
        )
    if place[:1] == _ZED and ("settings" in entry or entry.get("source") == "extension"):
        return f"{quoted(name)} was left out: a Zed extension starts it; add its command or url"
    return None


def _names(value: Any, key: Key) -> list[str]:
    if value is None or (isinstance(value, list) and all(isinstance(e, str) for e in value)):
        return value or []
    raise BadConfig(key, "expected a list of names")


def _project_of(file: Path) -> Path | None:
    """The project whose settings `file` holds, which is where the client starts its servers."""
    folder = file.parent.parent if file.parent.name == "mcpServers" else file.parent
    if folder.name in (".vscode", ".cursor"):
        return folder.parent
    if folder.name in (".codex", ".zed", ".continue", ".gemini", ".qwen"):
        # The file in the home folder applies to whichever project is open.
        return Path.cwd() if folder.parent == Path(os.path.expanduser("~")) else folder.parent
    return None


class _ServerConfig:
    """One server's entry in a client's file."""

    def __init__(
        self, entry: dict[str, Any], key: Key, file: Path, syntax: Syntax, draft: DraftServers
    ) -> None:
        if isinstance(nested := entry.get("command"), dict):  # Zed's older form
            rest = {name: each for name, each in nested.items() if name != "path"}
            entry = entry | rest | {"command": nested.get("path")}
        self._entry = entry
        self._key = key
        self._syntax = syntax
        self._draft = draft
        self._project = _project_of(file)
        self._workspace = self._project or file.parent

    def table(self) -> ServerTable:
        """The server's settings, with variables as a policy writes them. Raises BadConfig."""
        url = next(filter(None, map(self._setting, _URL_KEYS)), "")
        program = self._setting("command")
        if bool(url) == bool(program):
            raise BadConfig(
                self._key, "needs either command or url" + (", not both" if url else "")
            )
        used = _SHARED_KEYS | (_REMOTE_KEYS if url else _LOCAL_KEYS)
        for each in sorted(self._entry.keys() - used - _IGNORED_KEYS):
            self._note_left_out(each)
        return self._remote(url) if url else self._local(program)

    def tool_filter(self) -> ToolFilter:
        # Gemini also takes `tool(arguments)` as the tool's name.
        enabled, disabled = (
            frozenset(
                form
                for key in keys
                for name in _names(self._entry.get(key), (*self._key, key))
                for form in (name, name.partition("(")[0])
            )
            for keys in (_ENABLED_TOOLS, _DISABLED_TOOLS)
        )
        is_limited = any(self._entry.get(key) is not None for key in _ENABLED_TOOLS)
        return ToolFilter(enabled if is_limited else None, disabled)

    def _note_left_out(self, *place: str) -> None:
        if _at(self._entry, place):
            note = f"{dotted((*self._key, *place))} was left out{_HINTS.get(place[0], '')}"
            self._draft.notes.append(note)

    def _remote(self, url: str) -> ServerTable:
        key = next((each for each in _TRANSPORT_KEYS if self._entry.get(each)), "type")
        kind = re.sub(r"[-_ ]", "", self._setting(key).lower())
        if kind not in _TRANSPORTS:
            raise BadConfig((*self._key, key), f"unknown transport{suggest(kind, ('http', 'sse'))}")
        for option in sorted(self._object("requestOptions").keys() - {"headers", "timeout"}):
            self._note_left_out("requestOptions", option)
        return ServerTable(
            url=self._translate(url, ("url",)), headers=self._headers(), transport=_TRANSPORTS[kind]
        )

    def _headers(self) -> dict[str, str]:
        """The headers from all the settings that give any. A later one replaces an earlier one."""
        found: list[tuple[str, str]] = []
        for key in _BEARER_KEYS:
            if token := self._setting(key):
                found.append(("Authorization", f"Bearer {self._translate(token, (key,))}"))
        for place in (("headers",), ("http_headers",), ("requestOptions", "headers")):
            for name, text in self._texts(*place).items():
                if TRANSPORT_HEADER.fullmatch(name):
                    self._note_left_out(*place, name)
                else:
                    found.append((name, self._translate(text, (*place, name))))
        for name, variable in self._texts("env_http_headers").items():
            place = ("env_http_headers", name)
            found.append((name, self._variable(variable, place, is_secret_setting(name))))
        if variable := self._setting("bearer_token_env_var"):
            token = self._variable(variable, ("bearer_token_env_var",), True)
            found.append(("Authorization", f"Bearer {token}"))
        return dict({name.lower(): (name, value) for name, value in found}.values())

    def _local(self, program: str) -> ServerTable:
        arguments = self._entry.get("args") or []
        if not isinstance(arguments, list):
            raise BadConfig((*self._key, "args"), "expected a list, with one argument in each item")
        command = [program, *(self._text(each, "args", i) for i, each in enumerate(arguments))]
        # Cursor takes a whole command line here. A path may have spaces too, but has a slash first.
        if not arguments and re.match(r"[\w.-]+ ", program):
            line = re.sub(r"\$\{\{ *+([\w./-]++) *+\}\}", r"${{\1}}", program)
            try:
                command = shlex.split(line.replace("\\", "\\\\"))
            except ValueError:
                raise BadConfig((*self._key, "command"), "has a quote that is not closed") from None
        cwd = self._text(self._entry.get("cwd"), "cwd")
        env, forwarded = self._texts("env"), self._forwarded()
        # mcp-remote and shells expand an argument's ${NAME} themselves, from the entry's env.
        kept = {name for name, each in env.items() if each not in (f"${{{name}}}", f"${name}")}
        kept |= forwarded.keys()
        table = map_settings(
            ServerTable(command=tuple(command), env=env, cwd=cwd or None),
            lambda text, key: self._translate(text, key, kept if key[0] == "command" else ()),
        )
        cwd = table.cwd or ""
        elsewhere = self._workspace != self._draft.folder
        if elsewhere and (cwd or self._project) and not re.match(r"\$\{|[A-Za-z]:", cwd):
            cwd = str(self._workspace / cwd)
        return replace(table, env=forwarded | table.env, cwd=cwd or None)

    def _forwarded(self) -> dict[str, str]:
        """Codex's `env_vars`, which the server gets from the client's own environment."""
        items = self._entry.get("env_vars") or []
        if not isinstance(items, list):
            raise BadConfig((*self._key, "env_vars"), "expected a list of names")
        found = {}
        for index, item in enumerate(items):
            name = self._text(
                item.get("name") if isinstance(item, dict) else item, "env_vars", index
            )
            found[name] = self._variable(name, ("env_vars", index), False)
        return found

    def _variable(self, name: str, place: Key, required: bool) -> str:
        """A reference to a variable. Codex does without one that is unset; a secret is needed."""
        if not is_variable_name(name) or credential_spans("value", name):
            raise BadConfig(
                (*self._key, *place), "expected the name of an environment variable, not its value"
            )
        return f"${{{name}}}" if required or is_secret_setting(name) else f"${{{name}:-}}"

    def _translate(self, text: str, key: Key, kept: Collection[str] = ()) -> str:
        result = translate(text, self._syntax, self._workspace, kept)
        is_text = result == text.replace("${", "$${")
        if is_text and looks_like_variable(text) and not any(name in text for name in kept):
            self._draft.notes.append(
                f"{dotted((*self._key, *key))} has a $ that was read as text; "
                "if it is a variable, write ${NAME} in the policy"
            )
        return result

    def _setting(self, key: str) -> str:
        return self._text(self._entry.get(key), key).strip()

    def _text(self, value: Any, *place: str | int) -> str:
        if isinstance(value, bool):
            return json.dumps(value)
        if value is None or isinstance(value, str):
            return value or ""
        hint = "" if isinstance(value, list | dict) else "; put it in quotes"
        raise BadConfig((*self._key, *place), f"expected a string{hint}")

    def _object(self, *place: str) -> dict[str, Any]:
        table = _at(self._entry, place) or {}
        # A name such as `KEY=value` or YAML's `{KEY:value}` has the value in it, so is not quoted.
        if not isinstance(table, dict) or any(
            re.search("=|: " if each is not None else "[=:]", name) for name, each in table.items()
        ):
            raise BadConfig((*self._key, *place), "expected an object of names and values")
        return table

    def _texts(self, *place: str) -> dict[str, str]:
        items = self._object(*place).items()
        return {name: self._text(each, *place, name) for name, each in items if each is not None}
