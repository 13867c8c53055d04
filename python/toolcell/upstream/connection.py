"""What all transports have in common: requests, retries, and which tenant uses which connection."""

import asyncio
import contextlib
import itertools
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from typing import Any

from msgspec import Struct

from toolcell.limits import MIB
from toolcell.upstream.errors import (
    ConnectionLost,
    NotSent,
    Unreachable,
    Unrecognized,
    UpstreamError,
)
from toolcell.upstream.messages import ANY_RESPONSE, MessageHead, MessageReader, decode, encode

MAX_WAITS = 3
# The longest that a server's Retry-After delays listing and reconnecting.
MAX_RETRY_AFTER = 60.0

Headers = Mapping[str, str]
# The header name for each argument (a path of keys) that a tool's schema wants in a header too.
Mirrored = Mapping[tuple[str, ...], str]

MAX_TENANT_CONNECTIONS = 256
IDLE_TIMEOUT = 300.0

_RECONNECT_GAP = 0.1
_METHOD_NOT_FOUND = {"error": {"code": -32601, "message": "Method not found"}}
_UNCANCELLABLE = ("initialize", "server/discover")
# A change just before a subscription starts would be missed, so its start counts as one.
_TOOLS_CHANGED = ("notifications/tools/list_changed", "notifications/subscriptions/acknowledged")
_MAX_ANSWERS_IN_FLIGHT = 32
_FIRST_PAUSE, _MAX_PAUSE = 0.125, 30.0


def pause_after(error: UpstreamError | None, backoff: float) -> float:
    """The seconds before background work tries again. Jitter keeps replicas from trying at once."""
    asked = min(error.retry_after or 0, MAX_RETRY_AFTER) if error else 0
    return asked + backoff * random.uniform(0.5, 1)


async def retry_read(send: Callable[[], Awaitable[bytes]], wait_until: float = 0) -> bytes:
    """Send a read. Retry once if its connection breaks, and once if it was already closed.

    If the server asks for a wait that ends by `wait_until` (monotonic), wait and retry.
    """
    broken = reconnected = False
    waits = 0
    unanswered: UpstreamError | None = None
    while True:
        try:
            return await send()
        except UpstreamError as error:
            if isinstance(error, ConnectionLost):
                unanswered = error
            remaining = wait_until - time.monotonic()
            if (asked := error.retry_after) is not None:
                if waits == MAX_WAITS or asked > remaining:
                    raise type(unanswered or error)(str(error), retry_after=asked) from None
                waits += 1
                await asyncio.sleep(min(asked + random.uniform(0, 0.1 + asked / 10), remaining))
            elif isinstance(error, ConnectionLost) and not broken:
                broken = True
            elif isinstance(error, Unreachable) and not reconnected:
                reconnected = True
            elif unanswered and isinstance(error, NotSent):
                raise unanswered from None
            else:
                raise


class RpcRequest(Struct, frozen=True):
    """A request, ready to send. `cap` bounds its reply in bytes."""

    id: int
    method: str
    body: bytes
    headers: Headers
    cap: int
    write: bool


class Connection(ABC):
    """Once `lost`, a connection takes no more requests and is never reopened.

    `on_update` is called when the connection is lost, and when the server's tools may have changed.
    """

    # Whether the server may keep state for this connection, which tenants must then not share.
    stateful = False

    def __init__(self) -> None:
        self.on_update: Callable[[], None] = lambda: None
        self.lost: str | None = None
        self.version: str | None = None
        # The `_meta` that each request carries. None unless the protocol is the stateless one.
        self.stateless_meta: dict[str, Any] | None = None
        self.active_calls = 0
        self.last_used = time.monotonic()
        self._ids = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    async def open(self) -> None:
        """Make it possible to send."""

    @abstractmethod
    async def _exchange(self, request: RpcRequest) -> bytes:
        """Send a request, once, and return its reply."""

    @abstractmethod
    async def _post(self, body: bytes) -> None:
        """Send a message that has no reply."""

    @abstractmethod
    async def _close_transport(self) -> None:
        """Release the transport."""

    @abstractmethod
    def check_headers(self, headers: Headers) -> None:
        """Raise NotSent unless the transport can carry these headers for one call."""

    def routing_headers(self, params: Mapping[str, Any], mirrored: Mirrored) -> Headers:
        """The headers in which the transport repeats parts of a tool call. Raises NotSent."""
        return {}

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
        if self.stateless_meta:
            params["_meta"] = {**params.get("_meta", {}), **self.stateless_meta}
        number = next(self._ids)
        body = encode({"id": number, "method": method, "params": params})
        try:
            return await self._exchange(RpcRequest(number, method, body, headers, cap, write))
        except asyncio.CancelledError:
            if method not in _UNCANCELLABLE and not self.lost:
                self._send_cancellation(number)
            raise

    async def notify(self, method: str, params: Mapping[str, Any] | None = None) -> None:
        await self._post(encode({"method": method, **({"params": params} if params else {})}))

    def _send_cancellation(self, request: int) -> None:
        self._spawn(
            self._try_post({"method": "notifications/cancelled", "params": {"requestId": request}})
        )

    async def _try_post(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(UpstreamError, TimeoutError):
            async with asyncio.timeout(5):
                await self._post(encode(message))

    def _on_message(self, message: MessageHead) -> None:
        if message.id is None:
            if message.method in _TOOLS_CHANGED:
                self.on_update()
        elif len(self._tasks) < _MAX_ANSWERS_IN_FLIGHT:
            answer = {"result": {}} if message.method == "ping" else _METHOD_NOT_FOUND
            self._spawn(self._try_post({"id": message.id, **answer}))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def watch(self) -> None:
        """Subscribe to changes of the server's tools."""
        self._spawn(self._watch())

    async def _watch(self) -> None:
        pause = _FIRST_PAUSE
        while not self.lost:
            began = time.monotonic()
            failure = None
            try:
                if not await self._listen():
                    return
            except Unreachable as error:
                self.mark_lost(str(error))
            except Unrecognized:
                return
            except UpstreamError as error:
                failure = error
            lasted = time.monotonic() - began > _MAX_PAUSE
            pause = _FIRST_PAUSE if lasted else min(pause * 2, _MAX_PAUSE)
            await asyncio.sleep(pause_after(failure, pause))

    async def _listen(self) -> bool:
        """Receive notifications until their stream ends. False if the server does not offer any."""
        if not self.stateless_meta:
            return False
        wanted = {"notifications": {"toolsListChanged": True}}
        return not decode(await self.request("subscriptions/listen", wanted), ANY_RESPONSE).error

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the connection from being closed as idle."""
        self.active_calls += 1
        try:
            yield
        finally:
            self.active_calls -= 1
            self.last_used = time.monotonic()

    def mark_lost(self, reason: str) -> None:
        """Take no more requests. Those in flight may still get their replies."""
        if not self.lost:
            self.lost = reason
            self.on_update()

    async def close(self) -> None:
        self.on_update = lambda: None
        self.mark_lost("was disconnected")
        try:
            await self._close_transport()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)


class SharedStreamConnection(Connection):
    """A connection on which all replies arrive on one stream."""

    def __init__(self) -> None:
        super().__init__()
        self._reader = MessageReader(self._on_message, shared=True)

    @abstractmethod
    async def _send(self, request: RpcRequest) -> None: ...

    async def _exchange(self, request: RpcRequest) -> bytes:
        reply = self._reader.expect(request.id, request.cap)
        try:
            await self._send(request)
            outcome = await reply
        finally:
            self._reader.forget(request.id)
        if isinstance(outcome, UpstreamError):
            raise outcome
        return outcome

    def _fail_all(self, reason: str) -> None:
        self.mark_lost(reason)
        self._reader.fail(reason)


class ConnectionPool:
    """Opens one server's connections on demand, and closes those no longer needed.

    The main connection, under the key None, lists the tools. It serves all calls too, unless it is
    stateful: then each tenant gets its own. `connect` is told whether it opens the main one.
    """

    def __init__(self, connect: Callable[[bool], Awaitable[Connection]]) -> None:
        self._connect = connect
        self._open: dict[str | None, Connection] = {}
        self._opening: dict[str | None, asyncio.Task[Connection | NotSent]] = {}
        self._closing: dict[Connection, asyncio.Task[None]] = {}
        self._last_attempt = 0.0
        # The last attempt that was answered with Retry-After, and when.
        self._refusal: tuple[NotSent, float] | None = None
        self._closed = False

    async def get(self, tenant: str | None) -> Connection:
        """The connection that this tenant may use. Raises NotSent."""
        main = await self._get_or_open(None)
        return await self._get_or_open(tenant) if tenant is not None and main.stateful else main

    async def _get_or_open(self, key: str | None) -> Connection:
        connection = self._open.get(key)
        if connection and not connection.lost:
            connection.last_used = time.monotonic()
            return connection
        if self._closed:
            raise NotSent("was disconnected")
        if key not in self._opening:
            self._check_retry_after()
            self.remove_stale()
            if key is not None:
                self._evict_if_full()
            self._opening[key] = asyncio.create_task(self._try_open(key))
        attempt = self._opening[key]
        # Not a plain await: one caller's cancellation must not end the attempt for the others.
        await asyncio.wait([attempt])
        outcome = NotSent("was disconnected") if attempt.cancelled() else attempt.result()
        if isinstance(outcome, NotSent):
            raise NotSent(str(outcome), retry_after=outcome.retry_after)
        return outcome

    def _check_retry_after(self) -> None:
        """Raise NotSent while the wait that the server asked of new connections lasts."""
        if self._refusal:
            error, when = self._refusal
            asked, waited = error.retry_after or 0, time.monotonic() - when
            if waited < min(asked, MAX_RETRY_AFTER):
                raise NotSent(str(error), retry_after=asked - waited)

    async def _try_open(self, key: str | None) -> Connection | NotSent:
        try:
            if key is None:
                await asyncio.sleep(self._last_attempt + _RECONNECT_GAP - time.monotonic())
                self._last_attempt = time.monotonic()
            connection = self._open[key] = await self._connect(key is None)
            connection.last_used = time.monotonic()
            return connection
        except NotSent as error:
            if error.retry_after:
                self._refusal = error, time.monotonic()
            return error
        finally:
            del self._opening[key]

    def _evict_if_full(self) -> None:
        if len((self._open.keys() | self._opening.keys()) - {None}) < MAX_TENANT_CONNECTIONS:
            return
        idle = [
            key
            for key, connection in self._open.items()
            if key is not None and not connection.active_calls
        ]
        if not idle:
            raise NotSent(f"is busy with {MAX_TENANT_CONNECTIONS} other tenants; try again shortly")
        self._remove(min(idle, key=lambda key: self._open[key].last_used))

    def remove_stale(self) -> None:
        """Close lost connections, and tenants' connections that have been idle for long."""
        main = self._open.get(None)
        # A server that lost the main session lost them all. Reconnect before a write fails on one.
        restarted = main is not None and main.lost
        oldest = time.monotonic() - IDLE_TIMEOUT
        for key, connection in list(self._open.items()):
            idle = key is not None and not connection.active_calls and connection.last_used < oldest
            if restarted or connection.lost or idle:
                self._remove(key)

    def _remove(self, key: str | None) -> None:
        connection = self._open.pop(key)
        connection.mark_lost("was disconnected")
        self._closing[connection] = asyncio.create_task(self._close_when_unused(connection))

    async def _close_when_unused(self, connection: Connection) -> None:
        try:
            while connection.active_calls and not self._closed:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await connection.close()
        finally:
            del self._closing[connection]

    async def close(self) -> None:
        self._closed = True
        for attempt in self._opening.values():
            attempt.cancel()
        await asyncio.gather(*self._opening.values(), return_exceptions=True)
        for key in list(self._open):
            self._remove(key)
        await asyncio.gather(*self._closing.values())
