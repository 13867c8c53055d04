"""The keys of a policy file. The loader and the published JSON Schema both come from here."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from toolcell.contract import EngineName, Mode

Results = Literal["auto", "text"]
Action = Literal["allow", "approve", "deny"]
Glob = Annotated[str, Meta(min_length=1, max_length=256)]
Text = Annotated[str, Meta(min_length=1)]
Source = Annotated[
    str, Meta(description="session, tenant, subject, idempotency_key or claims.NAME")
]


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
