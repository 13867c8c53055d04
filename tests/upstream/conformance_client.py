"""The client that the MCP conformance suite runs: it calls each tool of the server at a URL."""

import asyncio
import json
import os
import sys

import httpx2
import tomli_w

from toolcell.limits import MIB
from toolcell.policy import parse_policy
from toolcell.upstream import Upstreams


def issuer_of(url):
    """A policy names its issuer, but the suite gives it only in the server's metadata."""
    server = httpx2.URL(url)
    metadata = server.copy_with(path=f"/.well-known/oauth-protected-resource{server.path}")
    return httpx2.get(metadata, trust_env=False).json()["authorization_servers"][0]


async def main(url):
    server = {"url": url, "read": ["*"]}
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    if "client_secret" in context:
        credentials = {key: context[key] for key in ("client_id", "client_secret")}
        server["oauth"] = {"issuer": issuer_of(url), **credentials}
    policy = parse_policy(tomli_w.dumps({"version": 1, "servers": {"suite": server}}))
    async with Upstreams(policy) as upstreams:
        await upstreams.connect("suite")
        for tool in upstreams.listings["suite"]:
            arguments = dict.fromkeys(tool.input_schema.get("required", ()), 2)
            reply = await upstreams.call("suite", tool.name, arguments, write=True, max_bytes=MIB)
            assert reply.error is None, reply.error


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
