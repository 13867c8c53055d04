"""The legacy transport: a stream at `/sse`, and posts to `/messages`."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from functools import partial

import anyio
import msgspec
from aiohttp import web
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp import types
from mcp.server.runner import serve_dual_era_loop
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from toolcell.caller import budget_of, narrowest
from toolcell.contract import Grant, Refused
from toolcell.grants import seconds_left
from toolcell.mcp_server.client import LIST_CHANGED, PING_EVERY, McpClient, caller_of, fingerprint
from toolcell.mcp_server.messages import RpcMessage, bad_request, read_message
from toolcell.mcp_server.tool import ExecutePython
from toolcell.web import EventStream, grant_of, mode_of

MAX_UNANSWERED = 256


class _SseSession:
    """One open stream, and the requests that still await an answer on it."""

    def __init__(self, caller: McpClient, stream: EventStream) -> None:
        self.caller = caller
        self._stream = stream
        self.owner = fingerprint(caller.grant)
        self._posts, self._posted = anyio.create_memory_object_stream[SessionMessage | Exception](
            MAX_UNANSWERED
        )
        self.open = True
        self._idle = asyncio.Event()
        self._unanswered: set[int | str] = set()

    def accept(self, grant: Grant, message: RpcMessage, checked: types.JSONRPCMessage) -> None:
        """Queue a posted message for the SDK. Raises Refused."""
        asked = (
            None if message.method is None or message.id is None else coerce_request_id(message.id)
        )
        if asked in self._unanswered:
            raise Refused(409, "is that of a request still in flight", field="id")
        try:
            if asked is not None and len(self._unanswered) >= MAX_UNANSWERED:
                raise anyio.WouldBlock
            self._posts.send_nowait(SessionMessage(checked))
        except anyio.WouldBlock:
            raise Refused(429, "too many requests are in flight on this stream") from None
        if (seconds_left(grant) or 0) > (seconds_left(self.caller.grant) or 0):
            self.caller.grant = grant
        if asked is not None:
            self._unanswered.add(asked)
            self._idle.clear()
        self._mark_answered(message.cancels)

    async def serve(self, tool: ExecutePython, changes: AsyncIterator[None]) -> None:
        replies, outgoing = anyio.create_memory_object_stream[SessionMessage]()
        dispatch = partial(
            serve_dual_era_loop, lifespan_state=self.caller, init_options=tool.handshake
        )
        with replies, outgoing:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_replies, outgoing)
                tasks.start_soon(dispatch, tool.server, self._posted, replies)
                try:
                    await self._notify_changes(changes)
                finally:
                    self.open = False
                tasks.cancel_scope.cancel()

    async def _notify_changes(self, changes: AsyncIterator[None]) -> None:
        async for _ in changes:
            if self.caller.initialized.is_set():
                await self._stream.send(LIST_CHANGED)
        # The grant has expired or the server is stopping. Runs that began still get their
        # answers, since they may have written.
        while self._unanswered:
            await self._idle.wait()

    def close(self) -> None:
        self._posts.close()
        self._posted.close()

    async def _send_replies(self, outgoing: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for item in outgoing:
            message = item.message
            await self._stream.send(message.model_dump(by_alias=True, exclude_unset=True))
            if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
                self._mark_answered(message.id)

    def _mark_answered(self, request_id: int | str | None) -> None:
        if request_id is not None:
            self._unanswered.discard(coerce_request_id(request_id))
        if not self._unanswered:
            self._idle.set()


def _check_options(request: web.Request, caller: McpClient) -> None:
    """A stream's options are fixed when it opens. Raises Refused if a post asks for others."""
    advice = "differs from the stream's; set it when you open /sse"
    if narrowest(mode_of(request), caller.mode) != caller.mode:
        raise Refused(400, advice, field="mode")
    if budget_of(request.query.getall("budget", ())) not in (None, caller.budget):
        raise Refused(400, advice, field="budget")
    for field, value in (("policy", caller.policy), ("session", caller.session)):
        if any(asked != value for asked in request.query.getall(field, ())):
            raise Refused(400, advice, field=field)


class LegacySse:
    """The handlers of `/sse` and `/messages`. A stream's posts must reach the same process."""

    def __init__(self, tool: ExecutePython) -> None:
        self._tool = tool
        self._sessions: dict[str, _SseSession] = {}

    async def get(self, request: web.Request) -> web.StreamResponse:
        caller, streams = caller_of(self._tool.cell, request), self._tool.streams
        session_id = secrets.token_hex(16)
        with streams.slot(caller.grant.tenant), EventStream(request, PING_EVERY) as stream:
            async with streams.watch(caller) as changes:
                session = self._sessions[session_id] = _SseSession(caller, stream)
                try:
                    # Relative, so that it also holds behind a proxy that adds a path prefix.
                    address = f"messages?session_id={session_id}"
                    response = await stream.write(f"event: endpoint\ndata: {address}\n\n".encode())
                    await session.serve(self._tool, changes)
                finally:
                    self._sessions.pop(session_id).close()
        return response

    async def post(self, request: web.Request) -> web.Response:
        grant = grant_of(request, "execute")
        message = await read_message(request)
        session = self._sessions.get(request.query.get("session_id", ""))
        if session is None or not session.open or session.owner != fingerprint(grant):
            raise Refused(404, "names no stream that this grant opened", field="session_id")
        _check_options(request, session.caller)
        if not isinstance(message, RpcMessage):
            return message
        fields = msgspec.structs.asdict(message)
        try:
            checked = types.jsonrpc_message_adapter.validate_python(
                {name: value for name, value in fields.items() if value is not None}
            )
        except ValidationError:
            return bad_request(None, types.INVALID_REQUEST, "This is not a JSON-RPC message.")
        session.accept(grant, message, checked)
        return web.Response(status=202)
