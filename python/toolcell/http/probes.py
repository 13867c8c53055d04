"""`/healthz` and `/readyz`."""

from typing import Literal

import msgspec
from aiohttp import web

from toolcell.contract import Refused
from toolcell.http.guard import Guard
from toolcell.service import Toolcell
from toolcell.web import json_response


class Health(msgspec.Struct, frozen=True):
    """The process is answering."""

    status: Literal["ok"]


class Readiness(msgspec.Struct, frozen=True):
    """Whether runs can start. A tool server that is down fails only the calls to it."""

    status: Literal["ready", "unready"]
    problems: dict[str, str]
    servers_down: dict[str, str]


def mount(app: web.Application, cell: Toolcell, guard: Guard) -> None:
    async def healthz(_request: web.Request) -> web.Response:
        return json_response(Health("ok"))

    async def may_audit(request: web.Request) -> bool:
        try:
            guard.check_host(request)
            return "audit" in (await guard.grant(request)).scopes
        except Refused:
            return False

    async def readyz(request: web.Request) -> web.Response:
        problems, down = cell.readiness(), cell.servers_down()
        # This route needs no grant, and the reasons can hold addresses and paths.
        if (problems or down) and not await may_audit(request):
            problems, down = dict.fromkeys(problems, "not ready"), dict.fromkeys(down, "down")
        if not problems:
            return json_response(Readiness("ready", problems, down))
        response = json_response(Readiness("unready", problems, down), status=503)
        response.headers["Retry-After"] = "1"
        return response

    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
