"""A loaded policy."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from toolcell.contract import EngineName, ToolSpec
from toolcell.limits import Limits
from toolcell.policy.constraints import leaves
from toolcell.policy.credentials import is_secret_argument
from toolcell.policy.document import Case, ClientTable, Document
from toolcell.policy.document import Flow as Flow
from toolcell.policy.globs import matches_any, matches_call
from toolcell.policy.pins import Pins, fingerprint
from toolcell.policy.rules import Rule, ToolRules

CLIENT = "client"
"""The server name under which scripts see the tools of a bridge caller."""

HIDDEN = "[redacted]"

MAX_TOOL_NAME = 256


class OAuth(Struct, frozen=True, kw_only=True):
    """Client credentials for one server. `scope` is separated by spaces."""

    issuer: str
    client_id: str
    client_secret: str
    scope: str | None = None
    resource: str | None = None
    allow_insecure_http: bool = False

    @property
    def scopes(self) -> list[str]:
        return (self.scope or "").split()

    def __repr__(self) -> str:
        return f"<OAuth {self.client_id}>"


class Server(Struct, frozen=True, kw_only=True):
    """How to reach one MCP server.

    `address` changes with the target but not with its credentials, and holds none of them.
    """

    name: str
    transport: Literal["stdio", "http", "sse"]
    address: str
    url: str | None = None
    command: tuple[str, ...] | None = None
    env: dict[str, str] = {}
    cwd: Path | None = None
    protocol: Literal["auto", "legacy"] = "auto"
    headers: dict[str, str] = {}
    bind_headers: dict[str, str] = {}
    oauth: OAuth | None = None

    def __repr__(self) -> str:
        return f"<Server {self.name} {self.address}>"


class Policy(Struct, frozen=True, kw_only=True, dict=True):
    """What scripts may do. `document` is the file as written, and `pins` its lock file."""

    name: str
    digest: str
    engine: EngineName
    imports: tuple[str, ...] | None
    skills: Path | None
    record: Literal["audit", "full"]
    redact: tuple[str, ...]
    approval_ttl: float
    max_parallel: int
    limits: Limits
    servers: dict[str, Server]
    tools: dict[str, ToolRules]
    client: ClientTable
    flows: tuple[Flow, ...]
    tests: tuple[Case, ...]
    secrets: tuple[str, ...]
    pins: Pins | None
    document: Document

    def __repr__(self) -> str:
        return f"<Policy {self.name} {self.digest}>"

    def rule(self, server: str, tool: str) -> Rule | None:
        """The merged rule for a tool, or None if the policy does not list it."""
        if len(tool) > MAX_TOOL_NAME or not (server == CLIENT or server in self.tools):
            return None
        return self._cached_rule(server, tool)

    @cached_property
    def _cached_rule(self) -> Callable[[str, str], Rule | None]:
        # Bounded, because scripts choose the names.
        return lru_cache(maxsize=8192)(self._rule)

    def _rule(self, server: str, tool: str) -> Rule | None:
        if server != CLIENT:
            return self.tools[server].rule(tool)
        if self.client_route(tool) == "script":
            return Rule(server=CLIENT, tool=tool, access="read")
        return None

    def client_route(self, tool: str) -> Literal["script", "direct"] | None:
        """How a bridge caller's own tool reaches the model, if at all."""
        if matches_any(tool, self.client.direct):
            return "direct"
        return "script" if matches_any(tool, self.client.script) else None

    def pinned(self, server: str, spec: ToolSpec) -> bool:
        """Whether the lock file, if there is one, holds exactly this definition."""
        if self.pins is None or server == CLIENT:
            return True
        locked = self.pins.get(server, {}).get(spec.name)
        return locked is not None and locked == fingerprint(spec)

    def flow_sources(self, server: str, tool: str) -> tuple[str, ...]:
        """The `from` globs that a call matches."""
        hit = (flow.source for flow in self.flows if matches_call(flow.source, server, tool))
        return tuple(dict.fromkeys(hit))

    def flows_into(self, server: str, tool: str) -> bool:
        """Whether earlier calls can change the decision on this one."""
        return any(matches_call(flow.to, server, tool) for flow in self.flows)

    def redacted(self, value: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A copy with secret-named keys hidden at any depth, and the hidden values as text."""
        hidden: list[str] = []

        def copy(item: Any, name: object = None) -> Any:
            if isinstance(name, str) and (
                is_secret_argument(name) or (self.redact and matches_any(name.lower(), self.redact))
            ):
                hidden.extend(str(one) for one in leaves(item) if one and type(one) in (str, int))
                return HIDDEN
            if isinstance(item, dict):
                return {key: copy(each, key) for key, each in item.items()}
            return [copy(each) for each in item] if isinstance(item, list | tuple) else item

        return copy(value), hidden
