"""The servers of a policy that is yet to be written, with their credentials moved to variables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from urllib.parse import urlsplit

import msgspec

from toolcell.policy.credentials import credential_spans, is_secret_setting
from toolcell.policy.document import ServerTable
from toolcell.policy.errors import Key, Mistake, dotted, in_file, quoted
from toolcell.policy.loading import build_policy
from toolcell.policy.model import CLIENT, Policy
from toolcell.policy.servers import build_server, is_http_url, map_settings, setting_name
from toolcell.policy.variables import required_variables


def _as_written(text: str, key: Key) -> str:
    return text


def variable_name(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")
    return name if name[:1].isalpha() else f"MCP_{name}"


class Outline:
    """What `toolcell init` knows before it has listed any tools.

    `variables` maps each variable that the user must set to the key that needs it. `notes` say
    what was renamed or left out. Neither holds a secret.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or Path()).absolute()
        self.servers: dict[str, ServerTable] = {}
        self.variables: dict[str, str] = {}
        self.notes: list[str] = []
        self._values: dict[str, str] = {}
        self._needs: dict[str, list[str]] = {}
        self._reserved: set[str] = set()

    def reserve(self, text: str) -> None:
        """Keep clear of the variables in `text`, or one server would get another's credential."""
        for name in re.findall(r"\$\{(?:[a-zA-Z]+:(?!-))?([^${}:]+)", text):
            self._reserved |= {name, variable_name(name)}

    def add_url(
        self, url: str, *, name: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Add an HTTP server; a path that ends in /sse means legacy SSE. Raises PolicyError."""
        with in_file("init"):
            if not is_http_url(url):
                raise Mistake((), "expected an http:// or https:// address, with no spaces")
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
        self, name: str, table: ServerTable, translate: Callable[[str, Key], str] = _as_written
    ) -> None:
        """Add a server. `translate` puts the rest of a setting in our syntax. Raises Mistake."""
        server = self._free_name(name)
        self.reserve(msgspec.json.encode(table).decode())
        needs: dict[str, str] = {}

        def lift(text: str, key: Key) -> str:
            called = setting_name(table, key)
            pieces, done = [], 0
            for start, end in credential_spans(called, text):
                variable = self._keep(server, key, called, text[start:end])
                pieces += [translate(text[done:start], key), f"${{{variable}}}"]
                done = end
            lifted = "".join([*pieces, translate(text[done:], key)])
            for variable in required_variables(lifted):
                needs.setdefault(variable, dotted(("servers", server, *key)))
            return lifted

        lifted = map_settings(table, lift)
        if not table.transport and re.match(r"[^?#]*/sse/?($|[?#])", table.url or ""):
            lifted = msgspec.structs.replace(lifted, transport="sse")
        build_server(server, lifted, self.folder, None)
        if server != name:
            self.notes.append(f"{quoted(name)} is called {server} in the policy")
        self.servers[server] = lifted
        self._needs[server] = list(needs)
        needs.pop("HOME", None)
        self.variables = needs | self.variables

    def unset(self, env: Mapping[str, str] | None = None) -> dict[str, list[str]]:
        """The servers that cannot be reached yet, each with the variables that it lacks."""
        known = self._env(env)
        lacking = {
            server: [variable for variable in needs if not known.get(variable)]
            for server, needs in self._needs.items()
        }
        return {server: variables for server, variables in lacking.items() if variables}

    def policy(self, env: Mapping[str, str] | None = None) -> Policy:
        """A policy to list tools with. It allows none, and lacks the servers in `unset`.

        Raises PolicyError.
        """
        unset = self.unset(env)
        servers = {name: table for name, table in self.servers.items() if name not in unset}
        data = msgspec.json.decode(msgspec.json.encode({"servers": servers}))
        with in_file("init"):
            return build_policy(data, "draft", self.folder, self._env(env))

    def mentions_secret(self, text: str) -> bool:
        """Whether `text`, which came from a server, repeats a credential that was moved out."""
        return any(value in text for value in self._values.values())

    def _env(self, env: Mapping[str, str] | None) -> dict[str, str]:
        return {**(os.environ if env is None else env), **self._values}

    def _free_name(self, name: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", name.rpartition("/")[2]).strip("_")[:60] or "tools"
        free, number = stem, 1
        while free in self.servers or free == CLIENT:
            number += 1
            free = f"{stem}_{number}"
        return free

    def _keep(self, server: str, key: Key, called: str, value: str) -> str:
        """Remember a credential under a variable that nothing else uses."""
        if key[0] == "env" and is_secret_setting(called):
            stem = variable_name(called)
        elif is_secret_setting(called) and called.lower() != "authorization":
            stem = variable_name(f"{server}_{re.sub('(?i)^x-', '', called)}")
        else:
            stem = variable_name(f"{server}_{'token' if key[0] == 'headers' else 'secret'}")
        free, number = stem, 1
        while self._values.get(free, value) != value or free in self._reserved:
            number += 1
            free = f"{stem}_{number}"
        self._values[free] = value
        return free
