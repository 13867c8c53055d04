"""The links to one server: a main one, and one for each tenant where the server keeps state."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from toolcell.upstream.errors import NotSent
from toolcell.upstream.link import Link

MAX_TENANT_LINKS = 256
IDLE_TIMEOUT = 300.0

_REDIAL_GAP = 0.1


class Links:
    """Opens links on demand, one attempt at a time for each, and closes those no longer needed.

    The main link, under the key None, lists the tools and serves callers that have no tenant.
    """

    def __init__(self, dial: Callable[[bool], Awaitable[Link]]) -> None:
        self._dial = dial
        self._open: dict[str | None, Link] = {}
        self._dialling: dict[str | None, asyncio.Task[Link | NotSent]] = {}
        self._closing: dict[Link, asyncio.Task[None]] = {}
        self._last_dial = 0.0
        self._closed = False

    async def get(self, tenant: str | None) -> Link:
        """The link that this tenant may use. Raises NotSent."""
        main = await self._own(None)
        return await self._own(tenant) if tenant is not None and main.private else main

    async def _own(self, key: str | None) -> Link:
        link = self._open.get(key)
        if link and not link.lost:
            link.last_used = time.monotonic()
            return link
        if self._closed:
            raise NotSent("was disconnected")
        if key not in self._dialling:
            self.sweep()
            if key is not None:
                self._make_room()
            self._dialling[key] = asyncio.create_task(self._attempt(key))
        attempt = self._dialling[key]
        # Not a plain await: one caller's cancellation must not end the attempt for the others.
        await asyncio.wait([attempt])
        outcome = NotSent("was disconnected") if attempt.cancelled() else attempt.result()
        if isinstance(outcome, NotSent):
            raise NotSent(str(outcome))
        return outcome

    async def _attempt(self, key: str | None) -> Link | NotSent:
        try:
            if key is None:
                await asyncio.sleep(self._last_dial + _REDIAL_GAP - time.monotonic())
                self._last_dial = time.monotonic()
            link = self._open[key] = await self._dial(key is None)
            link.last_used = time.monotonic()
            return link
        except NotSent as error:
            return error
        finally:
            del self._dialling[key]

    def _make_room(self) -> None:
        if len((self._open.keys() | self._dialling.keys()) - {None}) < MAX_TENANT_LINKS:
            return
        idle = [key for key, link in self._open.items() if key is not None and not link.users]
        if not idle:
            raise NotSent(f"is busy with {MAX_TENANT_LINKS} other tenants; try again shortly")
        self._retire(min(idle, key=lambda key: self._open[key].last_used))

    def sweep(self) -> None:
        """Let go of lost links, and of tenants' links that have been idle for long."""
        main = self._open.get(None)
        # If the server forgot the main session it forgot all, and a write should not find out.
        restarted = main is not None and main.lost
        oldest = time.monotonic() - IDLE_TIMEOUT
        for key, link in list(self._open.items()):
            idle = key is not None and not link.users and link.last_used < oldest
            if restarted or link.lost or idle:
                self._retire(key)

    def _retire(self, key: str | None) -> None:
        link = self._open.pop(key)
        link.lose("was disconnected")
        self._closing[link] = asyncio.create_task(self._close_when_unused(link))

    async def _close_when_unused(self, link: Link) -> None:
        try:
            while link.users and not self._closed:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await link.close()
        finally:
            del self._closing[link]

    async def close(self) -> None:
        self._closed = True
        for attempt in self._dialling.values():
            attempt.cancel()
        await asyncio.gather(*self._dialling.values(), return_exceptions=True)
        for key in list(self._open):
            self._retire(key)
        await asyncio.gather(*self._closing.values())
