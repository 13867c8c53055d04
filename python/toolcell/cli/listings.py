"""Asks a policy's servers for their tools, with no store and no sandbox."""

from collections.abc import Mapping, Sequence

from toolcell.cli import local
from toolcell.cli.terminal import warn
from toolcell.contract import ToolSpec
from toolcell.policy import Policy
from toolcell.upstream import Upstreams


def list_tools(policy: Policy) -> Mapping[str, Sequence[ToolSpec]]:
    """The tools of each server that answered. Each that did not gets a warning."""

    async def ask() -> Mapping[str, Sequence[ToolSpec]]:
        async with Upstreams(policy) as upstreams:
            for server in sorted(policy.servers.keys() - upstreams.listings.keys()):
                warn(f"server {server} is down: {upstreams.down.get(server, 'no answer')}")
            return upstreams.listings

    local.log_little()
    return local.complete(ask())
