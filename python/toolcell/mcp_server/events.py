"""Server-sent events on aiohttp, and the bound on how many streams stay open."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Self

import msgspec
from aiohttp import web

from toolcell.contract import Refused

# Proxies close a response that stays silent, and a closed response cancels its run.
PING_EVERY = 15.0
MAX_STREAMS = 4096
MAX_STREAMS_PER_TENANT = 1024

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
}


class EventStream:
    """A response that becomes an event stream with its first event, or after a silence."""

    def __init__(self, request: web.Request, *, pings: bool = True) -> None:
        self._request = request
        self._pings = pings
        self._writing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self.response: web.StreamResponse | None = None

    def __enter__(self) -> Self:
        if self._pings:
            self._timer = asyncio.get_running_loop().call_later(PING_EVERY, self._start_pinging)
        return self

    def __exit__(self, *_error: object) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _start_pinging(self) -> None:
        async def keep_pinging() -> None:
            while True:
                await self.ping()
                await asyncio.sleep(PING_EVERY)

        self._timer = asyncio.create_task(keep_pinging())

    async def ping(self) -> web.StreamResponse:
        return await self._write(b": ping\n\n")

    async def send(self, message: object) -> web.StreamResponse:
        return await self.event(b"message", msgspec.json.encode(message))

    async def event(self, name: bytes, line: bytes) -> web.StreamResponse:
        return await self._write(b"event: %b\ndata: %b\n\n" % (name, line))

    async def _write(self, frame: bytes) -> web.StreamResponse:
        if self.response is None:
            self.response = web.StreamResponse(headers=_HEADERS)
        # A lost connection also cancels the handler, which cleans up.
        with contextlib.suppress(ConnectionError):
            async with self._writing:
                await self.response.prepare(self._request)
                await self.response.write(frame)
        return self.response


class OpenStreams:
    """Limits the streams that wait for notifications. The service limits those that run scripts."""

    def __init__(self) -> None:
        self._by_tenant: Counter[str | None] = Counter()

    @contextlib.contextmanager
    def slot(self, tenant: str | None) -> Iterator[None]:
        """Raises Refused if too many streams are open."""
        if self._by_tenant[tenant] >= MAX_STREAMS_PER_TENANT:
            raise Refused(429, "this tenant has too many MCP streams open", retry_after=5)
        if self._by_tenant.total() >= MAX_STREAMS:
            raise Refused(503, "too many MCP streams are open", retry_after=5)
        self._by_tenant[tenant] += 1
        try:
            yield
        finally:
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
