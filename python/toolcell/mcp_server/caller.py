"""Who is at the other end of an MCP request or connection."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec
from aiohttp import web
from mcp.server import ServerRequestContext

from toolcell.contract import Grant, Refused
from toolcell.grants import seconds_left
from toolcell.service import Toolcell
from toolcell.web import grant_of, selection

_RENEWED_CLAIMS = frozenset({"exp", "iat", "nbf", "jti"})


class Caller(msgspec.Struct, kw_only=True):
    """The SDK hands this to each handler as its lifespan context."""

    grant: Grant
    policy: str
    session: str | None
    on_initialized: Callable[[], None] | None = None

    def current_grant(self) -> Grant:
        """Raises Refused once it has expired, which a connection can outlast."""
        left = seconds_left(self.grant)
        if left is not None and left <= 0:
            raise Refused(401, "the grant has expired")
        return self.grant


Context: TypeAlias = ServerRequestContext[Caller, Any]


def caller_of(cell: Toolcell, request: web.Request) -> Caller:
    """Raises Refused."""
    grant = grant_of(request, "execute")
    session, policy = selection(request)
    return Caller(grant=grant, policy=cell.policy_for(policy, grant).name, session=session)


def fingerprint(grant: Grant, *within: object) -> str:
    """The same for a grant and its renewal, and for no other grant. `within` narrows it."""
    claims = {name: value for name, value in grant.claims.items() if name not in _RENEWED_CLAIMS}
    lasting = msgspec.structs.replace(grant, claims=claims)
    return hashlib.sha256(msgspec.json.encode([lasting, within], order="sorted")).hexdigest()
