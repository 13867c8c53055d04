"""`GET /whoami`: the caller's grant, as the service understood it."""

import msgspec
from aiohttp import hdrs, web

from toolcell.contract import EngineName, Mode, Refused, Scope
from toolcell.service import Toolcell
from toolcell.web import grant_of, json_response


class UsablePolicy(msgspec.Struct, frozen=True):
    """A policy that the caller may name. `approval_ttl` is in seconds."""

    name: str
    engine: EngineName
    approval_ttl: float


class Identity(msgspec.Struct, frozen=True):
    """Who is asking, and what they may do."""

    subject: str | None
    tenant: str | None
    scopes: list[Scope]
    mode: Mode
    policies: list[UsablePolicy]


def mount(app: web.Application, cell: Toolcell) -> None:
    async def whoami(request: web.Request) -> web.Response:
        grant = grant_of(request)
        if not grant.scopes:
            raise Refused(403, "this needs a grant with any one scope")
        names = sorted(cell.policies) if grant.policy is None else [grant.policy]
        policies = [cell.policy_for(name, grant) for name in names]
        usable = [UsablePolicy(one.name, one.engine, one.approval_ttl) for one in policies]
        identity = Identity(grant.subject, grant.tenant, sorted(grant.scopes), grant.mode, usable)
        response = json_response(identity)
        response.headers[hdrs.CACHE_CONTROL] = "no-store"
        return response

    app.router.add_get("/whoami", whoami)
