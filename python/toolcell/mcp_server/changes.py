"""Tell long-lived connections when the tool's description changes, and when to end."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from toolcell.grants import seconds_left
from toolcell.mcp_server.caller import Caller
from toolcell.service import Toolcell

LIST_CHANGED: dict[str, Any] = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}


class Changes:
    """Wakes every watch of one server."""

    def __init__(self, cell: Toolcell) -> None:
        self._cell = cell
        self._watches: set[asyncio.Event] = set()
        self._closed = False

    def close(self) -> None:
        """End every watch, now and from now on."""
        self._closed = True
        for woken in self._watches:
            woken.set()

    @contextlib.asynccontextmanager
    async def watch(self, caller: Caller) -> AsyncIterator[AsyncIterator[None]]:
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

    async def _digest(self, caller: Caller) -> str:
        return (await self._cell.catalog(caller.policy, grant=caller.grant)).digest
