"""Call a policy's servers, whose connections are shared across reloads."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from toolcell.contract import ToolSpec
from toolcell.policy import Policy
from toolcell.upstream.errors import (
    NotSent,
)
from toolcell.upstream.results import Reply
from toolcell.upstream.server_client import ServerClient

START_WAIT = 20.0


class Upstreams:
    """Long-lived connections to a policy's servers.

    Each server's tools are listed every `relist` seconds, or as its `ttlMs` allows, and when it
    announces a change.
    `listings` holds the last known ones, and `on_change` is called after they change.
    """

    def __init__(
        self, policy: Policy, *, relist: float = 10, on_change: Callable[[], None] | None = None
    ) -> None:
        self.listings: Mapping[str, tuple[ToolSpec, ...]] = {}
        self._policy = policy
        self._relist = relist
        self._on_change = on_change
        self._secrets = set(policy.secrets)
        self._servers: dict[str, ServerClient] = {}

    @property
    def down(self) -> Mapping[str, str]:
        """What is wrong with each server that is not working."""
        return {name: server.down for name, server in self._servers.items() if server.down}

    def for_policy(
        self, policy: Policy, *, on_change: Callable[[], None] | None = None
    ) -> "Upstreams":
        """The servers of a reloaded policy, sharing each connection whose settings are unchanged.

        `start` connects the others. Close the new object even if it is never started: a shared
        server stays connected until all its owners have closed. Both objects mask the secrets of
        both policies.
        """
        successor = Upstreams(policy, relist=self._relist, on_change=on_change)
        self._secrets.update(policy.secrets)
        successor._secrets.update(self._policy.secrets)
        for name, server in self._servers.items():
            server.add_secrets(policy.secrets)
            if policy.servers.get(name) == self._policy.servers[name]:
                successor._add(name, server)
        successor._update_listings()
        return successor

    def _add(self, name: str, server: ServerClient) -> None:
        server.owners.append(self._changed)
        self._servers[name] = server

    async def start(self) -> None:
        """Connect to all servers, and wait a bounded time for them. One that is down is retried."""
        for name, settings in self._policy.servers.items():
            if name not in self._servers:
                self._add(name, ServerClient(settings, self._secrets, self._relist))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_WAIT):
                for server in self._servers.values():
                    await server.tried.wait()

    async def close(self) -> None:
        """End all sessions, and stop the servers that were started here, unless they are shared."""
        servers, self._servers = self._servers, {}
        await asyncio.gather(*(server.release(self._changed) for server in servers.values()))

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    def _update_listings(self) -> None:
        self.listings = {
            name: tuple(server.listing.tools.values())
            for name in self._policy.servers
            if (server := self._servers.get(name)) and server.listing
        }

    def _changed(self) -> None:
        self._update_listings()
        if self._on_change:
            # Scheduled, so that an exception in the callback cannot break the connection.
            asyncio.get_running_loop().call_soon(self._on_change)

    def _server(self, name: str) -> ServerClient:
        if name not in self._servers:
            raise NotSent(f"server {name!r} is not connected")
        return self._servers[name]

    async def connect(self, server: str, *, tenant: str | None = None) -> None:
        """Return once the server is listed, and a call can be sent to it. Raises NotSent."""
        await self._server(server).connect(tenant)

    async def probe(self, server: str) -> None:
        """List the server's tools now, which shows that it answers. Raises UpstreamError."""
        await self._server(server).probe()

    async def call(
        self,
        server: str,
        tool: str,
        arguments: Mapping[str, Any],
        *,
        write: bool,
        headers: Mapping[str, str] = {},
        meta: Mapping[str, Any] = {},
        tenant: str | None = None,
        results: str = "auto",
        raw: bool = False,
        retry_for: float = 0,
        max_bytes: int,
    ) -> Reply:
        """Call a tool. There is no timeout: cancel the call, and the server is told.

        A read is sent once more if its connection breaks. It also waits and retries a few times
        when the server asks for that, within `retry_for` seconds. A write is never sent again.

        Raises:
            NotSent: The tool certainly did not run.
            Unanswered: It may have.
            TooLarge: It ran, and its result is over `max_bytes`.
        """
        params: dict[str, Any] = {"name": tool, "arguments": dict(arguments)}
        if meta:
            params["_meta"] = dict(meta)
        return await self._server(server).call(
            params,
            write=write,
            headers=headers,
            tenant=tenant,
            parse=results != "text",
            raw=raw,
            retry_for=retry_for,
            max_bytes=max_bytes,
        )
