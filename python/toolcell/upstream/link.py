"""One connection to a server: what all transports have in common."""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from typing import Any

from mcp_types import METHOD_NOT_FOUND
from msgspec import Struct

from toolcell.limits import MIB
from toolcell.upstream.errors import Misunderstood, Unreachable, UpstreamError
from toolcell.upstream.framing import Inbox
from toolcell.upstream.messages import ANY_RESPONSE, Address, decode, encode

Headers = Mapping[str, str]

_UNCANCELLABLE = ("initialize", "server/discover")
# A change just before a subscription starts would be missed, so its start counts as one.
_NOTICES = ("notifications/tools/list_changed", "notifications/subscriptions/acknowledged")
_MAX_ANSWERS_IN_FLIGHT = 32
_FIRST_PAUSE, _MAX_PAUSE = 0.125, 30.0


class Outgoing(Struct, frozen=True):
    """A request, ready to send. `cap` bounds its reply in bytes."""

    id: int
    method: str
    body: bytes
    headers: Headers
    cap: int
    write: bool


class Link(ABC):
    """A connection. Once `lost` it takes no more requests, and is never repaired.

    `on_news` is called when the link is lost, and when the server's tools may have changed.
    """

    def __init__(self) -> None:
        self.on_news: Callable[[], None] = lambda: None
        self.lost: str | None = None
        self.version: str | None = None
        # The `_meta` that each request carries under the stateless protocol; None before it.
        self.envelope: dict[str, Any] | None = None
        self.users = 0
        self.last_used = time.monotonic()
        self._ids = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    @abstractmethod
    def private(self) -> bool:
        """Whether the server may keep state for this link, which tenants must then not share."""

    @abstractmethod
    async def open(self) -> None:
        """Make it possible to send."""

    @abstractmethod
    async def _exchange(self, request: Outgoing) -> bytes:
        """Send a request, once, and return its reply."""

    @abstractmethod
    async def _post(self, body: bytes) -> None:
        """Send a message that has no reply."""

    @abstractmethod
    async def _shut(self) -> None:
        """Release the transport."""

    @abstractmethod
    def check_headers(self, headers: Headers) -> None:
        """Raise NotSent unless the transport can carry these headers for one call."""

    async def request(
        self,
        method: str,
        params: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] = {},
        cap: int = MIB,
        write: bool = False,
    ) -> bytes:
        """The server's reply, not yet parsed. Raises UpstreamError."""
        if self.lost:
            raise Unreachable(self.lost)
        params = dict(params or {})
        if self.envelope:
            params["_meta"] = {**params.get("_meta", {}), **self.envelope}
        number = next(self._ids)
        body = encode({"id": number, "method": method, "params": params})
        try:
            return await self._exchange(Outgoing(number, method, body, headers, cap, write))
        except asyncio.CancelledError:
            if method not in _UNCANCELLABLE and not self.lost:
                self._abandon(number)
            raise

    async def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        await self._post(encode({"method": method, **({"params": params} if params else {})}))

    def _abandon(self, request: int) -> None:
        self._soon(
            self._tell({"method": "notifications/cancelled", "params": {"requestId": request}})
        )

    async def _tell(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(5):
                await self._post(encode(message))

    def _on_message(self, message: Address) -> None:
        if message.id is None:
            if message.method in _NOTICES:
                self.on_news()
        elif len(self._tasks) < _MAX_ANSWERS_IN_FLIGHT:
            refusal = {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
            answer = {"result": {}} if message.method == "ping" else refusal
            self._soon(self._tell({"id": message.id, **answer}))

    def _soon(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def watch(self) -> None:
        """Ask to hear of changes to the server's tools."""
        self._soon(self._watch())

    async def _watch(self) -> None:
        pause = _FIRST_PAUSE
        while not self.lost:
            began = time.monotonic()
            try:
                if not await self._listen():
                    return
            except Unreachable as error:
                self.lose(str(error))
            except Misunderstood:
                return
            except UpstreamError:
                pass
            lasted = time.monotonic() - began > _MAX_PAUSE
            pause = _FIRST_PAUSE if lasted else min(pause * 2, _MAX_PAUSE)
            await asyncio.sleep(pause)

    async def _listen(self) -> bool:
        """Hear notices until their stream ends. False if asking again is of no use."""
        if not self.envelope:
            return False
        wanted = {"notifications": {"toolsListChanged": True}}
        return not decode(await self.request("subscriptions/listen", wanted), ANY_RESPONSE).error

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the link from being closed as idle."""
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.last_used = time.monotonic()

    def lose(self, reason: str) -> None:
        """Take no more requests. Those in flight go on for as long as the transport lets them."""
        if not self.lost:
            self.lost = reason
            self.on_news()

    async def close(self) -> None:
        self.on_news = lambda: None
        self.lose("was disconnected")
        try:
            await self._shut()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)


class SharedStream(Link):
    """A link on which all replies come down one stream."""

    def __init__(self) -> None:
        super().__init__()
        self._inbox = Inbox(self._on_message, shared=True)

    @abstractmethod
    async def _send(self, request: Outgoing) -> None: ...

    async def _exchange(self, request: Outgoing) -> bytes:
        reply = self._inbox.expect(request.id, request.cap)
        try:
            await self._send(request)
            outcome = await reply
        finally:
            self._inbox.forget(request.id)
        if isinstance(outcome, UpstreamError):
            raise outcome
        return outcome

    def _break(self, reason: str) -> None:
        self.lose(reason)
        self._inbox.fail(reason)
