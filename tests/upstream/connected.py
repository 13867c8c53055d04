"""A client of one test server, and a bounded wait."""

import asyncio
import contextlib
import json

from toolcell.limits import MIB
from toolcell.policy import parse_policy
from toolcell.upstream import Upstreams

SECRET = 'sk-9f3/Ab"c\\7&-51d0'


class Client:
    def __init__(self, upstreams: Upstreams, server: str) -> None:
        self.upstreams = upstreams
        self.server = server

    def tools(self):
        return {spec.name: spec for spec in self.upstreams.listings[self.server]}

    async def reply(self, tool, arguments=None, *, write=False, max_bytes=32 * MIB, **options):
        call = self.upstreams.call(
            self.server, tool, arguments or {}, write=write, max_bytes=max_bytes, **options
        )
        return await asyncio.wait_for(call, 60)

    async def value(self, tool, arguments=None, **options):
        reply = await self.reply(tool, arguments, **options)
        assert reply.error is None
        return json.loads(reply.value)


@contextlib.asynccontextmanager
async def connected(table: str, *, relist: float = 600, on_change=None):
    policy = parse_policy("version = 1\n" + table, env={"SHOP_TOKEN": SECRET})
    async with Upstreams(policy, relist=relist, on_change=on_change) as upstreams:
        yield Client(upstreams, next(iter(policy.servers)))
