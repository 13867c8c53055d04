"""Who is at the other end of an MCP request or connection."""

from collections.abc import Callable
from typing import Any, TypeAlias

from aiohttp import web
from mcp.server import ServerRequestContext
from msgspec.structs import replace

from toolcell.caller import Caller
from toolcell.contract import Grant, Refused
from toolcell.grants import seconds_left
from toolcell.record import digest
from toolcell.service import Toolcell
from toolcell.web import grant_of, selection

_RENEWED_CLAIMS = frozenset({"exp", "iat", "nbf", "jti"})


class McpClient(Caller):
    """A caller on a connection. The SDK passes it to each handler as the lifespan context."""

    on_initialized: Callable[[], None] | None = None

    def current_grant(self) -> Grant:
        """Raises Refused if the grant has expired since the connection opened."""
        left = seconds_left(self.grant)
        if left is not None and left <= 0:
            raise Refused(401, "the grant has expired")
        return self.grant


Context: TypeAlias = ServerRequestContext[McpClient, Any]


def caller_of(cell: Toolcell, request: web.Request) -> McpClient:
    """Raises Refused."""
    return McpClient.of(cell, grant_of(request, "execute"), *selection(request))


def fingerprint(grant: Grant, *parts: object) -> str:
    """A digest of a grant and `parts` that stays the same when the grant is renewed."""
    claims = {name: value for name, value in grant.claims.items() if name not in _RENEWED_CLAIMS}
    return digest(replace(grant, claims=claims), parts)
