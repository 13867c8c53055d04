"""An MCP server that does whatever it is asked, and logs it. The oracles believe only this log."""

import asyncio
import json
from collections import defaultdict
from typing import NamedTuple

from aiohttp import web

_MODERN = "2026-07-28"


class Heard(NamedTuple):
    site: str
    tool: str
    arguments: dict
    headers: dict


def tool(name, *parameters):
    schema = {"type": "object", "properties": {each: {} for each in parameters}}
    return {"name": name, "inputSchema": schema}


class Witness:
    """Serves `/SITE/mcp`. The log is by `X-Session`, so a late call is never another run's."""

    def __init__(self):
        self.origin = ""
        self.tools = []
        self.log = defaultdict(list)
        self.price = 1
        self.deaf = False
        self.on_call = None

    def table(self, name, site=None):
        url = f"{self.origin}/{site or name}/mcp"
        return f'[servers.{name}]\nurl = "{url}"\nbind_headers = {{ X-Session = "session" }}\n'

    def application(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/{site}/mcp", self._post)
        return app

    async def _post(self, request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        result = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        if message["method"] == "server/discover":
            result |= {"supportedVersions": [_MODERN], "capabilities": {"tools": {}}}
        elif message["method"] == "tools/list":
            result |= {"tools": self.tools}
        elif message["method"] != "tools/call":
            error = {"code": -32601, "message": "Method not found"}
            return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error})
        elif self.deaf:
            return web.Response(status=503)
        else:
            result |= await self._call(request, message["params"])
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    async def _call(self, request, params):
        site, arguments = request.match_info["site"], params["arguments"]
        heard = Heard(site, params["name"], arguments, dict(request.headers))
        self.log[request.headers.get("X-Session")].append(heard)
        if self.on_call:
            self.on_call(heard)
        size = arguments.get("n")
        size = min(size, 100_000) if type(size) is int else 0
        value = arguments
        match heard.tool:
            case "rows":
                value = list(range(size))
            case "blob":
                value = "x" * size
            case "price":
                value = self.price
            case "slow":
                await asyncio.sleep(0.005)
        content = [{"type": "text", "text": json.dumps(value)}]
        return {"content": content, "structuredContent": value, "isError": heard.tool == "fail"}
