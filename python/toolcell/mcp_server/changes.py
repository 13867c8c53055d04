"""Tell long-lived connections when the tool's description changes, and when to end."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from toolcell.contract import Refused
from toolcell.grants import seconds_left
from toolcell.mcp_server.client import McpClient
from toolcell.service import Toolcell

LIST_CHANGED: dict[str, Any] = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}


class ToolChanges:
    """Lets each connection of one server watch its tool's description."""

    def __init__(self, cell: Toolcell) -> None:
        self._cell = cell
        self._watches: set[asyncio.Event] = set()
        self._closed = False

    def close(self) -> None:
        """End all watches, and any that start later."""
        self._closed = True
        for woken in self._watches:
            woken.set()

    @contextlib.asynccontextmanager
    async def watch(self, caller: McpClient) -> AsyncIterator[AsyncIterator[None]]:
        """Each change that this caller can see, until its grant expires or the server stops."""
        woken = asyncio.Event()
        self._watches.add(woken)
        unsubscribe = self._cell.subscribe(
            lambda policy: woken.set() if policy == caller.policy else None
        )

        async def changes(seen: str) -> AsyncIterator[None]:
            # A renewed grant can move the expiry, so it is read again after each wait.
            while not self._closed and ((left := seconds_left(caller.grant)) is None or left > 0):
                try:
                    async with asyncio.timeout(left):
                        await woken.wait()
                except TimeoutError:
                    continue
                woken.clear()
                if not self._closed and (digest := await self._digest(caller)) != seen:
                    seen = digest
                    yield

        try:
            yield changes(await self._digest(caller))
        finally:
            unsubscribe()
            self._watches.discard(woken)

    async def _digest(self, caller: McpClient) -> str:
        try:
            return (await caller.catalog(self._cell)).digest
        except Refused:  # A reload removed the policy.
            return ""
