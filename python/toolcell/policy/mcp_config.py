"""The servers that `toolcell init` starts from: a URL, a command, or an `mcpServers` file.

Such files come from Claude Desktop, Claude Code, Cursor, VS Code and the like.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec

from toolcell.policy.credentials import credential_spans, is_secret_setting
from toolcell.policy.document import FENCE_HINT, ServerTable, read_text
from toolcell.policy.errors import BadConfig, Key, dotted, in_file, quoted, suggest
from toolcell.policy.loading import build_policy
from toolcell.policy.model import CLIENT, Policy
from toolcell.policy.servers import (
    NOT_A_URL,
    TRANSPORT_HEADER,
    build_server,
    is_http_url,
    map_settings,
    required_variables,
    setting_name,
)

MAX_SERVERS = 200

_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")
_REFERENCE = re.compile(r"\$\{(?:([^${}]*)\})?")

_URL_KEYS = ("url", "serverUrl", "httpUrl")
_USED_KEYS = {*_URL_KEYS, "command", "args", "env", "cwd", "headers", "type", "transport"}
_USED_KEYS |= {"transportType", "disabled", "enabled"}
_IGNORED_KEYS = {"name", "description", "timeout", "gallery", "version", "dev", "icon"}
_TRANSPORTS: dict[str, Literal["sse", "http"] | None] = {
    "": None,
    "stdio": None,
    "sse": "sse",
    "http": "http",
    "streamablehttp": "http",
}


def variable_name(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return name if name[:1].isalpha() else f"MCP_{name}"


class DraftServers:
    """The servers of a policy being drafted, with their credentials replaced by variables.

    `variables` maps each variable that the user must set to the key that needs it. `notes` say
    what was renamed or left out. Neither holds a secret.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or Path()).absolute()
        self.servers: dict[str, ServerTable] = {}
        self.variables: dict[str, str] = {}
        self.notes: list[str] = []
        self._credentials: dict[str, str] = {}
        self._required: dict[str, list[str]] = {}
        self._reserved: set[str] = set()

    def reserve(self, text: str) -> None:
        """Never reuse a variable in `text`, or one server would get another's credential."""
        for name in re.findall(r"\$\{(?:[a-zA-Z]+:(?!-))?([^${}:]+)", text):
            self._reserved |= {name, variable_name(name)}

    def add_url(
        self, url: str, *, name: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Add an HTTP server; a path that ends in /sse means legacy SSE. Raises PolicyError."""
        with in_file("init"):
            if not is_http_url(url):
                raise BadConfig((), NOT_A_URL)
            parts = urlsplit(url)
            labels = (parts.hostname or "").split(".")[:-1]
            words = [each for each in labels if each not in ("mcp", "api", "www")]
            guess = words[-1] if words and words[-1][:1].isalpha() else "tools"
            table = ServerTable(url=url, headers=dict(headers or {}))
            self.add(name or guess, table)

    def add_command(self, command: Sequence[str], *, name: str | None = None) -> None:
        """Add a server that runs on stdio. Raises PolicyError."""
        with in_file("init"):
            guess = PurePath(command[0]).stem if len(command) == 1 else "tools"
            self.add(name or guess, ServerTable(command=tuple(command)))

    def add(
        self,
        name: str,
        table: ServerTable,
        translate: Callable[[str, Key], str] = lambda text, _: text,
    ) -> None:
        """Add a server. `translate` rewrites another client's `${...}`. Raises BadConfig."""
        server = self._unused_name(name)
        self.reserve(msgspec.json.encode(table).decode())
        needs: dict[str, str] = {}

        def replace_credentials(text: str, key: Key) -> str:
            setting = setting_name(table, key)
            pieces, done = [], 0
            for start, end in credential_spans(setting, text):
                variable = self._store_credential(server, key, setting, text[start:end])
                pieces += [translate(text[done:start], key), f"${{{variable}}}"]
                done = end
            cleaned = "".join([*pieces, translate(text[done:], key)])
            for variable in required_variables(cleaned):
                needs.setdefault(variable, dotted(("servers", server, *key)))
            return cleaned

        cleaned = map_settings(table, replace_credentials)
        if not table.transport and re.match(r"[^?#]*/sse/?($|[?#])", table.url or ""):
            cleaned = msgspec.structs.replace(cleaned, transport="sse")
        build_server(server, cleaned, self.folder, None)
        if server != name:
            self.notes.append(f"{quoted(name)} is called {server} in the policy")
        self.servers[server] = cleaned
        self._required[server] = list(needs)
        needs.pop("HOME", None)
        self.variables = needs | self.variables

    def unset(self, env: Mapping[str, str] | None = None) -> dict[str, list[str]]:
        """The servers that cannot be reached yet, each with the variables that it lacks."""
        known = self._env(env)
        missing = {
            server: [variable for variable in needs if not known.get(variable)]
            for server, needs in self._required.items()
        }
        return {server: variables for server, variables in missing.items() if variables}

    def policy(self, env: Mapping[str, str] | None = None) -> Policy:
        """A policy only for listing tools: it allows none, and omits the servers in `unset`.

        Raises PolicyError.
        """
        unset = self.unset(env)
        servers = {name: table for name, table in self.servers.items() if name not in unset}
        data = msgspec.json.decode(msgspec.json.encode({"servers": servers}))
        with in_file("init"):
            return build_policy(data, "draft", self.folder, self._env(env))

    def mentions_secret(self, text: str) -> bool:
        """Whether `text`, which came from a server, contains one of the replaced credentials."""
        return any(value in text for value in self._credentials.values())

    def _env(self, env: Mapping[str, str] | None) -> dict[str, str]:
        return {**(os.environ if env is None else env), **self._credentials}

    def _unused_name(self, name: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name.rpartition("/")[2]).strip("_")[:60] or "tools"
        free, number = stem, 1
        while free in self.servers or free == CLIENT:
            number += 1
            free = f"{stem}_{number}"
        return free

    def _store_credential(self, server: str, key: Key, setting: str, value: str) -> str:
        """Remember a credential under a variable that nothing else uses."""
        if key[0] == "env" and is_secret_setting(setting):
            stem = variable_name(setting)
        elif is_secret_setting(setting) and setting.lower() != "authorization":
            stem = variable_name(f"{server}_{re.sub('(?i)^x-', '', setting)}")
        else:
            stem = variable_name(f"{server}_{'token' if key[0] == 'headers' else 'secret'}")
        free, number = stem, 1
        while self._credentials.get(free, value) != value or free in self._reserved:
            number += 1
            free = f"{stem}_{number}"
        self._credentials[free] = value
        return free


def read_mcp_config(path: str | os.PathLike[str], *, folder: Path | None = None) -> DraftServers:
    """The servers in a client's JSON file, for a policy to be saved in `folder`.

    Raises PolicyError.
    """
    file = Path(path)
    draft = DraftServers(folder)
    with in_file(file):
        key, servers = _find_servers(_parse(read_text(file)))
        draft.reserve(json.dumps(servers))
        if len(servers) > MAX_SERVERS:
            raise BadConfig(key, f"has more than {MAX_SERVERS} servers")
        for name, entry in servers.items():
            if not isinstance(entry, dict):
                raise BadConfig((*key, name), "expected an object with command or url")
            if entry.get("disabled") is True or entry.get("enabled") is False:
                draft.notes.append(f"{quoted(name)} is disabled, and was left out")
            else:
                _ServerConfig(entry, (*key, name), file.absolute().parent, draft).add_as(name)
        if not draft.servers:
            raise BadConfig(key, "has no server that is enabled")
    return draft


def _parse(text: str) -> Any:
    # A JSON5 parser would read "C:\Users" as "C:Users". Spaces keep the line numbers right.
    for extra in (_COMMENT, _TRAILING_COMMA):
        text = extra.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    try:
        # Numbers stay as they are spelled, since they end up in a command or a variable.
        data = json.loads(text, parse_int=str, parse_float=str)
        json.dumps(data, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        hint = ""
        if "escape" in error.msg:
            hint = "; double each backslash"
        elif text[error.pos : error.pos + 1] in ("“", "”", "'"):
            hint = "; use straight double quotes"
        elif text.lstrip().startswith("```"):
            hint = FENCE_HINT
        elif not text.strip():
            hint = "; the file is empty"
        elif text.lstrip().startswith('"'):
            hint = "; put { and } around it"
        raise BadConfig((), f"is not valid JSON: {error}{hint}") from None
    except UnicodeEncodeError:
        raise BadConfig((), "has a \\u escape that is half a character") from None
    return data


def _find_servers(data: Any) -> tuple[Key, dict[str, Any]]:
    for key in (("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp.servers",)):
        found = data
        for step in key:
            found = found.get(step) if isinstance(found, dict) else None
        if found and isinstance(found, dict):
            return key, found
    entries = data.values() if isinstance(data, dict) else ()
    if entries and all(isinstance(e, dict) and e.keys() & {"command", *_URL_KEYS} for e in entries):
        return (), data
    raise BadConfig(
        (), 'has no servers; expected an object of them under "mcpServers" or "servers"'
    )


class _ServerConfig:
    """One server's entry in a client's JSON file."""

    def __init__(self, entry: dict[str, Any], key: Key, home: Path, draft: DraftServers) -> None:
        self._entry = entry
        self._key = key
        self._draft = draft
        self._in_workspace = home.name in (".vscode", ".cursor")
        self._workspace = home.parent if self._in_workspace else home
        self._env = self._texts("env")

    def add_as(self, name: str) -> None:
        url = next(filter(None, (self._text(self._entry.get(k), k) for k in _URL_KEYS)), "").strip()
        program = self._text(self._entry.get("command"), "command").strip()
        if bool(url) == bool(program):
            raise BadConfig(
                self._key, "needs either command or url" + (", not both" if url else "")
            )
        for each in sorted(self._entry.keys() - _USED_KEYS - _IGNORED_KEYS):
            self._note_left_out(each)
        table = self._remote(url) if url else self._local(program)
        self._draft.add(name, table, self._translate)

    def _note_left_out(self, *place: str) -> None:
        value = self._entry.get(place[0])
        if value:
            hints = {
                "envFile": "; add its variables to env, as ${NAME}",
                "auth": "; see the oauth key",
                "oauth": "; see the oauth key",
            }
            note = f"{dotted((*self._key, *place))} was left out{hints.get(place[0], '')}"
            self._draft.notes.append(note)

    def _remote(self, url: str) -> ServerTable:
        for each in ("env", "args", "cwd"):
            self._note_left_out(each)
        keys = ("type", "transport", "transportType")
        key = next((each for each in keys if self._entry.get(each)), "type")
        kind = re.sub(r"[-_ ]", "", self._text(self._entry.get(key), key).lower())
        if kind not in _TRANSPORTS:
            raise BadConfig((*self._key, key), f"unknown transport{suggest(kind, ('http', 'sse'))}")
        headers = self._texts("headers")
        for name in list(filter(TRANSPORT_HEADER.fullmatch, headers)):
            self._note_left_out("headers", name)
            del headers[name]
        return ServerTable(url=url, headers=headers, transport=_TRANSPORTS[kind])

    def _local(self, program: str) -> ServerTable:
        self._note_left_out("headers")
        arguments = self._entry.get("args") or []
        if not isinstance(arguments, list):
            raise BadConfig((*self._key, "args"), "expected a list, with one argument in each item")
        command = [program, *(self._text(each, "args", i) for i, each in enumerate(arguments))]
        # Cursor takes a whole command line here. A path may have spaces too, but has a slash first.
        if not arguments and re.match(r"[\w.-]+ ", program):
            try:
                command = shlex.split(program.replace("\\", "\\\\"))
            except ValueError:
                raise BadConfig((*self._key, "command"), "has a quote that is not closed") from None
        cwd = self._text(self._entry.get("cwd"), "cwd")
        elsewhere = self._workspace != self._draft.folder
        if elsewhere and (cwd or self._in_workspace) and not re.match(r"\$\{|[A-Za-z]:", cwd):
            cwd = str(self._workspace / cwd)
        return ServerTable(command=tuple(command), env=self._env, cwd=cwd or None)

    def _text(self, value: Any, *place: str | int) -> str:
        if isinstance(value, bool):
            return json.dumps(value)
        if value is None or isinstance(value, str):
            return value or ""
        raise BadConfig((*self._key, *place), "expected a string")

    def _texts(self, key: str) -> dict[str, str]:
        table = self._entry.get(key) or {}
        if not isinstance(table, dict):
            raise BadConfig((*self._key, key), "expected an object of names and values")
        return {n: self._text(each, key, n) for n, each in table.items() if each is not None}

    def _translate(self, text: str, key: Key) -> str:
        return _REFERENCE.sub(lambda match: self._reference(match, key), text)

    def _reference(self, match: re.Match[str], key: Key) -> str:
        inner = match[1] or ""
        editor_variables = {
            "workspaceFolder": str(self._workspace),
            "workspaceRoot": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": "${HOME}",
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        if inner in editor_variables:
            return editor_variables[inner]
        if variable := re.fullmatch(r"(env:)?([A-Za-z_][A-Za-z0-9_]*(?::-.*)?)", inner):
            # mcp-remote and shells expand an argument's ${NAME} themselves, from the entry's env.
            is_literal = key[0] == "command" and self._env.get(inner, match[0]) != match[0]
            return f"${match[0]}" if is_literal else f"${{{variable[2]}}}"
        if prompt := re.fullmatch(r"(?:env|input|config|command|workspaceFolder):(.+)", inner):
            return f"${{{variable_name(prompt[1])}}}"
        return f"${match[0]}"
