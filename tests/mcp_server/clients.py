"""The Python SDK's client on each transport."""

import asyncio
import contextlib

import httpx2
from mcp import Client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

TRANSPORTS = ["2026", "2025", "sse"]
EMAIL = "mcp.shop.send_email(to='a@example.com')"
YES = types.ElicitResult(action="accept", content={"approve": True})


@contextlib.asynccontextmanager
async def connect(url, transport, *, query="", headers=None, **options):
    # The client's own TLS set-up is slow, and loopback has no use for it.
    def http_client(headers=headers, **_ignored):
        return httpx2.AsyncClient(headers=headers, timeout=60, verify=False, trust_env=False)

    async with contextlib.AsyncExitStack() as held:
        if transport == "sse":
            wire = sse_client(f"{url}/sse{query}", headers, httpx_client_factory=http_client)
        else:
            http = await held.enter_async_context(http_client())
            wire = streamable_http_client(f"{url}/mcp{query}", http_client=http)
        mode = "auto" if transport == "2026" else "legacy"
        yield await held.enter_async_context(Client(wire, mode=mode, **options))


async def run(client, code):
    """The text that a model would read, and whether it is marked as an error."""
    answer = await client.call_tool("execute_python", {"code": code})
    (block,) = answer.content
    return block.text, answer.is_error


async def description(client):
    (tool,) = (await client.list_tools()).tools
    return tool.description


class User:
    """Answers each form with the next of `answers`, and keeps what was asked."""

    def __init__(self, *answers):
        self.answers = list(answers)
        self.asked = []

    async def __call__(self, _context, params):
        self.asked.append(params.message)
        return self.answers.pop(0)


class Notices:
    """A client's message handler."""

    def __init__(self):
        self.changed = asyncio.Event()

    async def __call__(self, message):
        if isinstance(message, types.ToolListChangedNotification):
            self.changed.set()

    async def add_a_tool(self, client, name):
        """Have the shop add a tool, wait for the notice, and find the tool in the description."""
        swap = f"mcp.shop.swap_tools(add=[{name!r}])"
        async with asyncio.timeout(30):
            if client.protocol_version.startswith("2026"):
                async with client.listen(tools_list_changed=True) as changes:
                    await run(client, swap)
                    await anext(aiter(changes))
            else:
                await run(client, swap)
                await self.changed.wait()
        assert name in await description(client)
