"""Streamable HTTP at `/mcp`, in which any replica can answer any request.

The SDK's own transport keeps pre-2026 sessions in one process, or else gives up elicitation and
notifications. So the HTTP framing is here, and the SDK checks and dispatches each message. A
session id is not stored: it says whether the client shows forms, and scopes its request ids.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import anyio
import msgspec
from aiohttp import hdrs, web
from mcp import MCPError, types
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.shared import inbound
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.transport_context import TransportContext
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from toolcell.contract import Grant, Refused
from toolcell.mcp_server.client import LIST_CHANGED, PING_EVERY, McpClient, caller_of, fingerprint
from toolcell.mcp_server.elicitation import supports_forms
from toolcell.mcp_server.messages import RpcMessage, bad_request, error_reply, read_message
from toolcell.mcp_server.tool import ExecutePython
from toolcell.store import Store, StoreError
from toolcell.web import EventStream, json_response, label

MAX_ANSWER = 4096
_POLL_EVERY = 0.5
_ANSWER_TTL = 60
_SESSION = "Mcp-Session-Id"
_VERSION = "Mcp-Protocol-Version"
_SHOWS_FORMS = "forms."

_Ask = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


class AnswerRelay:
    """Carries a client's answer to the request that waits for it, on this replica or another."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, asyncio.Future[bytes]] = {}

    async def deliver(self, grant: Grant, session: str | None, answer: RpcMessage) -> None:
        """Raises Refused."""
        key = fingerprint(grant, "mcp answer", session, answer.id)
        result = msgspec.json.encode(answer.result)
        if len(result) > MAX_ANSWER:
            raise Refused(413, f"is larger than {MAX_ANSWER} bytes", field="result")
        if waiter := self._waiting.pop(key, None):
            waiter.set_result(result)
            return
        try:
            await self._store.remember(key, result, _ANSWER_TTL)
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
    """The SDK's `DispatchContext` for one request. Without `ask` it only sends notifications."""

    message_metadata = None

    def __init__(self, request_id: int | str | None, stream: EventStream, ask: _Ask | None) -> None:
        self.request_id = request_id
        self.can_send_request = ask is not None
        self.transport = TransportContext(kind="streamable-http", can_send_request=ask is not None)
        self.cancel_requested = anyio.Event()
        self._stream = stream
        self._ask = ask

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> dict[str, Any]:
        if self._ask is None:
            raise NoBackChannelError(method)
        return await self._ask({"method": method, "params": params or {}})

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> None:
        await self._stream.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    async def progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """The protocol leaves progress optional, and a script has none to report."""


def _accepts_events(request: web.Request) -> bool:
    accept = request.headers.get(hdrs.ACCEPT, "*/*")
    return "text/event-stream" in accept or "*/*" in accept


class StreamableHttp:
    """The handlers of `/mcp`."""

    def __init__(self, tool: ExecutePython) -> None:
        self._tool = tool
        self._relay = AnswerRelay(tool.cell.store)
        self._running: dict[str, anyio.CancelScope] = {}

    async def get(self, request: web.Request) -> web.StreamResponse:
        """The stream on which pre-2026 clients wait for notifications."""
        caller, streams = caller_of(self._tool.cell, request), self._tool.streams
        if label(request, _VERSION) not in (None, *HANDSHAKE_PROTOCOL_VERSIONS):
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        if "text/event-stream" not in request.headers.get(hdrs.ACCEPT, ""):
            raise Refused(406, "must be text/event-stream: this is an MCP endpoint", field="Accept")
        with streams.slot(caller.grant.tenant), EventStream(request, PING_EVERY) as stream:
            async with streams.watch(caller) as changes:
                response = await stream.ping()
                async for _ in changes:
                    await stream.send(LIST_CHANGED)
        return response

    async def post(self, request: web.Request) -> web.StreamResponse:
        caller = caller_of(self._tool.cell, request)
        version = label(request, _VERSION)
        message = await read_message(request)
        if not isinstance(message, RpcMessage):
            return message
        if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
            return await self._legacy(request, caller, message, version)
        return await self._modern(request, caller, message, version)

    async def _modern(
        self, request: web.Request, caller: McpClient, message: RpcMessage, version: str
    ) -> web.StreamResponse:
        if message.method is None:
            return bad_request(None, types.INVALID_REQUEST, "This protocol takes no responses.")
        if twice := inbound.find_duplicated_routing_header(request.headers.items()):
            return bad_request(message.id, types.HEADER_MISMATCH, f"{twice} was sent twice.")
        route = (
            inbound.unsupported_protocol_version_rejection(version)
            if message.id is None
            else inbound.classify_inbound_request(
                {"method": message.method, "params": message.params}, headers=request.headers
            )
        )
        if route is None:
            return web.Response(status=202)
        if isinstance(route, inbound.InboundLadderRejection):
            return bad_request(message.id, route.code, route.message, route.data)
        connection = Connection.from_envelope(version, route.client_info, route.client_capabilities)
        streaming = _accepts_events(request)
        with contextlib.ExitStack() as held:
            if message.method == "subscriptions/listen":
                if not streaming:
                    raise Refused(406, "must include text/event-stream", field="Accept")
                held.enter_context(self._tool.streams.slot(caller.grant.tenant))
            stream = held.enter_context(EventStream(request, PING_EVERY if streaming else None))
            channel = RequestChannel(message.id, stream, None)
            reply = await self._dispatch(caller, connection, channel, message)
            if stream.response is not None:
                return await stream.send(reply)
        unknown = "error" in reply and reply["error"]["code"] == types.METHOD_NOT_FOUND
        return json_response(reply, status=404 if unknown else 200)

    async def _legacy(
        self, request: web.Request, caller: McpClient, message: RpcMessage, version: str | None
    ) -> web.StreamResponse:
        session = label(request, _SESSION)
        if message.method is None:
            await self._relay.deliver(caller.grant, session, message)
            return web.Response(status=202)
        if message.id is None:
            if scope := self._running.get(fingerprint(caller.grant, session, message.cancels)):
                scope.cancel()
            return web.Response(status=202)
        opening = message.method == "initialize"
        streaming = _accepts_events(request)
        forms = streaming and session is not None and session.startswith(_SHOWS_FORMS)
        connection = Connection.from_envelope(
            version or (LATEST_HANDSHAKE_VERSION if opening else types.DEFAULT_NEGOTIATED_VERSION),
            None,
            {"elicitation": {}} if forms else None,
        )
        key = fingerprint(caller.grant, session, message.id)
        reply = None
        with EventStream(request, PING_EVERY if streaming else None) as stream:
            ask = partial(self._relay.ask, caller.grant, session, stream) if forms else None
            channel = RequestChannel(message.id, stream, ask)
            with anyio.CancelScope() as scope:
                # With no session to tell them apart, one client could cancel another's request.
                if session is not None:
                    self._running[key] = scope
                try:
                    reply = await self._dispatch(caller, connection, channel, message)
                finally:
                    self._running.pop(key, None)
            if reply is None:
                return await stream.ping()
            if stream.response is not None:
                return await stream.send(reply)
        response = json_response(reply)
        if opening and "result" in reply:
            prefix = _SHOWS_FORMS if supports_forms(connection.client_capabilities) else ""
            response.headers[_SESSION] = prefix + secrets.token_hex(16)
        return response

    async def _dispatch(
        self,
        caller: McpClient,
        connection: Connection,
        channel: RequestChannel,
        message: RpcMessage,
    ) -> dict[str, Any]:
        tool = self._tool
        runner = ServerRunner(tool.server, connection, caller, init_options=tool.handshake)
        try:
            result = await runner.on_request(channel, message.method or "", message.params)
        except Exception as error:
            return error_reply(message.id, modern_error_data(error))
        return {"jsonrpc": "2.0", "id": message.id, "result": result}
