"""Runs in fastmcp's own environment: CodeMode in front of one server, on a kept connection."""

import argparse
import asyncio

from fastmcp import Client
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from fastmcp.experimental.transforms.code_mode import CodeMode, MontySandboxProvider
from fastmcp.server import create_proxy


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--url")
    parser.add_argument("--stdio", nargs="+")
    options = parser.parse_args()
    if options.url:
        transport = StreamableHttpTransport(options.url, max_sse_event_size=None)
    else:
        transport = StdioTransport(options.stdio[0], options.stdio[1:])
    async with Client(transport) as client:
        proxy = create_proxy(client)
        # Without its own `search`, which would hide the server's; with our memory limit.
        sandbox = MontySandboxProvider(limits={"max_memory": 256 * 2**20})
        proxy.add_transform(
            CodeMode(sandbox_provider=sandbox, discovery_tools=[], max_tool_calls=None)
        )
        await proxy.run_http_async(
            host="127.0.0.1", port=options.port, show_banner=False, log_level="warning"
        )


asyncio.run(main())
