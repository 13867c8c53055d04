"""Streamable HTTP at `/mcp`, in which any replica can answer any request.

The SDK's own transport keeps pre-2026 sessions in one process, or else gives up elicitation and
notifications. So the HTTP framing is here, and the SDK checks and dispatches each message. A
session id is not stored: it says whether the client shows forms, and scopes its request ids.
"""

import contextlib
import secrets
from typing import Any

import anyio
from aiohttp import hdrs, web
from mcp import types
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.shared import inbound
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from toolcell.contract import Refused
from toolcell.mcp_server.channel import AnswerRelay, RequestChannel
from toolcell.mcp_server.client import McpClient, caller_of, fingerprint
from toolcell.mcp_server.messages import Message, failure, read_message, rejection
from toolcell.mcp_server.questions import can_ask
from toolcell.mcp_server.streams import LIST_CHANGED, PING_EVERY, OpenStreams
from toolcell.mcp_server.tool import ExecutePython
from toolcell.web import EventStream, json_response, label

_SESSION = "Mcp-Session-Id"
_VERSION = "Mcp-Protocol-Version"
_SHOWS_FORMS = "forms."


def _accepts_events(request: web.Request) -> bool:
    accept = request.headers.get(hdrs.ACCEPT, "*/*")
    return "text/event-stream" in accept or "*/*" in accept


class Streamable:
    """The handlers of `/mcp`."""

    def __init__(self, tool: ExecutePython, streams: OpenStreams) -> None:
        self._tool = tool
        self._streams = streams
        self._relay = AnswerRelay(tool.cell.store)
        self._running: dict[str, anyio.CancelScope] = {}

    async def get(self, request: web.Request) -> web.StreamResponse:
        """The stream on which pre-2026 clients wait for notifications."""
        caller = caller_of(self._tool.cell, request)
        if (
            label(request, _VERSION) or LATEST_HANDSHAKE_VERSION
        ) not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise web.HTTPMethodNotAllowed(request.method, ["POST"])
        if "text/event-stream" not in request.headers.get(hdrs.ACCEPT, ""):
            raise Refused(406, "must be text/event-stream: this is an MCP endpoint", field="Accept")
        with self._streams.slot(caller.grant.tenant), EventStream(request, PING_EVERY) as stream:
            async with self._tool.changes.watch(caller) as changes:
                response = await stream.ping()
                async for _ in changes:
                    await stream.send(LIST_CHANGED)
        return response

    async def post(self, request: web.Request) -> web.StreamResponse:
        caller = caller_of(self._tool.cell, request)
        version = label(request, _VERSION)
        message = await read_message(request)
        if not isinstance(message, Message):
            return message
        if version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
            return await self._legacy(request, caller, message, version)
        return await self._modern(request, caller, message, version)

    async def _modern(
        self, request: web.Request, caller: McpClient, message: Message, version: str
    ) -> web.StreamResponse:
        if message.method is None:
            return rejection(None, types.INVALID_REQUEST, "This protocol takes no responses.")
        if twice := inbound.find_duplicated_routing_header(request.headers.items()):
            return rejection(message.id, types.HEADER_MISMATCH, f"{twice} was sent twice.")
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
            return rejection(message.id, route.code, route.message, route.data)
        connection = Connection.from_envelope(version, route.client_info, route.client_capabilities)
        streaming = _accepts_events(request)
        with contextlib.ExitStack() as held:
            if message.method == "subscriptions/listen":
                if not streaming:
                    raise Refused(406, "must include text/event-stream", field="Accept")
                held.enter_context(self._streams.slot(caller.grant.tenant))
            stream = held.enter_context(EventStream(request, PING_EVERY if streaming else None))
            channel = RequestChannel(message.id, stream, caller.grant, None, None)
            reply = await self._dispatch(caller, connection, channel, message)
            if stream.response is not None:
                return await stream.send(reply)
        unknown = "error" in reply and reply["error"]["code"] == types.METHOD_NOT_FOUND
        return json_response(reply, status=404 if unknown else 200)

    async def _legacy(
        self, request: web.Request, caller: McpClient, message: Message, version: str | None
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
            relay = self._relay if forms else None
            channel = RequestChannel(message.id, stream, caller.grant, session, relay)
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
            prefix = _SHOWS_FORMS if can_ask(connection.client_capabilities) else ""
            response.headers[_SESSION] = prefix + secrets.token_hex(16)
        return response

    async def _dispatch(
        self, caller: McpClient, connection: Connection, channel: RequestChannel, message: Message
    ) -> dict[str, Any]:
        tool = self._tool
        runner = ServerRunner(tool.server, connection, caller, init_options=tool.handshake)
        try:
            result = await runner.on_request(channel, message.method or "", message.params)
        except Exception as error:
            return failure(message.id, modern_error_data(error))
        return {"jsonrpc": "2.0", "id": message.id, "result": result}
