"""The servers that `toolcell init` drafts a policy for, with their credentials kept out of it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from urllib.parse import urlsplit

import msgspec

from toolcell.policy.credentials import Span, credential_spans, is_secret_setting, worth_masking
from toolcell.policy.document import ServerTable
from toolcell.policy.errors import BadConfig, Key, dotted, in_file, quoted
from toolcell.policy.loading import build_policy
from toolcell.policy.model import CLIENT, Policy
from toolcell.policy.servers import (
    NOT_A_URL,
    build_server,
    is_http_url,
    map_settings,
    required_variables,
    setting_name,
)

# An escaped reference that starts a word counts too: the server's command may expand it.
_REFERENCE = re.compile(r"(?:(?<![\w$])\$|(?<!\$))\$\{([A-Za-z_]\w*)(?::-([^{}]*))?\}", re.ASCII)


class ToolFilter(msgspec.Struct, frozen=True):
    """The tools that a client's file turns on and off. With no `enabled`, all others are on."""

    enabled: frozenset[str] | None = None
    disabled: frozenset[str] = frozenset()

    def allows(self, tool: str) -> bool:
        return tool not in self.disabled and (self.enabled is None or tool in self.enabled)


def variable_name(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return name if name[:1].isalpha() else f"MCP_{name}"


def _literal_credentials(setting: str, text: str) -> list[Span]:
    """The positions of the credentials in a setting, also beside a `${NAME}` or with a `$${`."""
    references = [each.span() for each in _REFERENCE.finditer(text)]
    spans = credential_spans(setting, text)
    edges = [0, *(edge for span in references for edge in span), len(text)]
    for first, last in zip(edges[::2], edges[1::2], strict=True):
        piece = text[first:last].replace("$${", "$$(")
        spans += [
            (first + start, first + end)
            for start, end in credential_spans(setting, piece)
            if not references or worth_masking(piece[start:end])
        ]
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


class DraftServers:
    """The servers of a policy being drafted, with their credentials replaced by variables.

    `variables` maps each variable that the user must set to the key that needs it. `notes` say
    what was renamed or left out. Neither holds a secret.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or Path()).absolute()
        self.servers: dict[str, ServerTable] = {}
        self.filters: dict[str, ToolFilter] = {}
        self.variables: dict[str, str] = {}
        self.notes: list[str] = []
        self._credentials: dict[str, str] = {}
        self._required: dict[str, list[str]] = {}
        self._reserved: set[str] = set()

    def reserve(self, table: ServerTable) -> None:
        """Never reuse a variable of `table`, or one server would get another's credential."""
        self._reserved.update(re.findall(r"\$\{(\w+)", msgspec.json.encode(table).decode()))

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

    def add(self, name: str, table: ServerTable, tools: ToolFilter | None = None) -> None:
        """Add a server whose settings use a policy's `${NAME}`. Raises BadConfig."""
        server = self._unused_name(name)
        self.reserve(table)
        needs: dict[str, str] = {}

        def replace_credentials(text: str, key: Key) -> str:
            setting = setting_name(table, key)
            text = self._without_secret_defaults(text, setting, ("servers", server, *key))
            pieces, done = [], 0
            for start, end in _literal_credentials(setting, text):
                value = text[start:end].replace("$${", "${")
                variable = self._store_credential(server, key, setting, value)
                pieces += [text[done:start], f"${{{variable}}}"]
                done = end
            cleaned = "".join([*pieces, text[done:]])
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
        self.filters[server] = tools or ToolFilter()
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

    def _without_secret_defaults(self, text: str, setting: str, key: Key) -> str:
        def shorten(reference: re.Match[str]) -> str:
            variable, default = reference[1], reference[2] or ""
            if not (credential_spans(variable, default) or credential_spans(setting, default)):
                return reference[0]
            self.notes.append(f"{dotted(key)}: the default of {variable} was left out as a secret")
            return reference[0].partition(":-")[0] + "}"

        return _REFERENCE.sub(shorten, text)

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
