"""Send notifications and requests to the client during one streamable HTTP request."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.transport_context import TransportContext

from toolcell.contract import Grant, Refused
from toolcell.mcp_server.client import fingerprint
from toolcell.mcp_server.messages import Message
from toolcell.store import Store, StoreError
from toolcell.web import EventStream

MAX_ANSWER = 4096
_POLL_EVERY = 0.5
_KEPT_FOR = 60


class AnswerRelay:
    """Carries a client's answer to the request that waits for it, on this replica or another."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, asyncio.Future[bytes]] = {}

    async def deliver(self, grant: Grant, session: str | None, answer: Message) -> None:
        """Raises Refused."""
        key = fingerprint(grant, "mcp answer", session, answer.id)
        result = msgspec.json.encode(answer.result)
        if len(result) > MAX_ANSWER:
            raise Refused(413, f"is larger than {MAX_ANSWER} bytes", field="result")
        if waiter := self._waiting.pop(key, None):
            waiter.set_result(result)
            return
        try:
            await self._store.remember(key, result, _KEPT_FOR)
        except StoreError:
            raise Refused(503, "the store is unavailable", retry_after=1) from None

    async def ask(
        self, grant: Grant, session: str | None, stream: EventStream, request: dict[str, Any]
    ) -> dict[str, Any]:
        """Send a request down `stream` and wait for its result. Raises MCPError."""
        request_id = secrets.token_urlsafe(16)
        key = fingerprint(grant, "mcp answer", session, request_id)
        waiter = self._waiting[key] = asyncio.get_running_loop().create_future()
        try:
            await stream.send({"jsonrpc": "2.0", "id": request_id, **request})
            while not waiter.done():
                await asyncio.wait([waiter], timeout=_POLL_EVERY)
                with contextlib.suppress(StoreError):
                    stored = {} if waiter.done() else await self._store.recall([key])
                    if stored.get(key) and self._waiting.pop(key, None):
                        waiter.set_result(stored[key][0])
        finally:
            self._waiting.pop(key, None)
        result: dict[str, Any] | None = msgspec.json.decode(waiter.result())
        if result is None:
            raise MCPError(types.INTERNAL_ERROR, "The client answered with an error.")
        return result


class RequestChannel:
    """The SDK's `DispatchContext`. Without a relay, it cannot ask the client anything."""

    message_metadata = None

    def __init__(
        self,
        request_id: int | str | None,
        stream: EventStream,
        grant: Grant,
        session: str | None,
        relay: AnswerRelay | None,
    ) -> None:
        self.request_id = request_id
        self.can_send_request = relay is not None
        self.transport = TransportContext(
            kind="streamable-http", can_send_request=self.can_send_request
        )
        self.cancel_requested = anyio.Event()
        self._stream = stream
        self._grant = grant
        self._session = session
        self._relay = relay

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> dict[str, Any]:
        if self._relay is None:
            raise NoBackChannelError(method)
        request = {"method": method, "params": params or {}}
        return await self._relay.ask(self._grant, self._session, self._stream, request)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> None:
        await self._stream.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    async def progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """The protocol leaves progress optional, and a script has none to report."""
