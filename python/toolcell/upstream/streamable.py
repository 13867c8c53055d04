"""The streamable HTTP transport: each request is a POST, and a broken reply may be resumed."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import aiohttp
from mcp.shared.inbound import MCP_NAME_HEADER, encode_header_value, mcp_param_headers

from toolcell.retry_after import BUSY
from toolcell.upstream.connection import Connection, Headers, Mirrored, RpcRequest
from toolcell.upstream.errors import (
    ConnectionLost,
    NotSent,
    RateLimited,
    Unanswered,
    Unreachable,
    UpstreamError,
)
from toolcell.upstream.http import (
    SESSION_HEADER,
    Endpoint,
    check_headers,
    next_chunk,
    short_body,
    status_error,
)
from toolcell.upstream.messages import (
    ANY_RESPONSE,
    MESSAGE_HEAD,
    McpEventParser,
    MessageReader,
    decode,
)
from toolcell.upstream.retries import MAX_RETRY_AFTER

# How many resumes in a row may end at once with no new event.
MAX_STALLED_RESUMES = 5

# A stream that lasted this long was probably closed for being idle, while its tool still runs.
_IDLE_STREAM = 10.0
_EVENT_STREAM = "text/event-stream"
_BROKEN = "closed the connection before it answered"


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith(_EVENT_STREAM)


def _not_resumed(error: UpstreamError) -> ConnectionLost:
    why = f"{_BROKEN}, and the reply could not be resumed: it {error}"
    return ConnectionLost(why, retry_after=error.retry_after)


class StreamableConnection(Connection):
    """Streamable HTTP: each request is a POST, answered as JSON or as an event stream."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._url = endpoint.url
        self._session: str | None = None

    def check_headers(self, headers: Headers) -> None:
        check_headers(headers)
        if self._session and any(name.lower() == SESSION_HEADER for name in headers):
            raise NotSent(
                f"issues its own {SESSION_HEADER}, so the policy cannot bind that header;"
                " bind another header or an argument"
            )

    def routing_headers(self, params: Mapping[str, Any], mirrored: Mirrored) -> Headers:
        if not self.stateless_meta:
            return {}
        try:
            name = encode_header_value(params["name"])
            return {MCP_NAME_HEADER: name, **mcp_param_headers(mirrored, params["arguments"])}
        except UnicodeEncodeError:
            raise NotSent("was not called: an argument holds a lone surrogate") from None

    async def open(self) -> None:
        pass

    def _headers(self, method: str | None = None) -> dict[str, str]:
        headers = {"Accept": f"application/json, {_EVENT_STREAM}"}
        if self.version:
            headers["mcp-protocol-version"] = self.version
        if self.stateless_meta and method:
            headers["mcp-method"] = method
        if self._session:
            headers[SESSION_HEADER] = self._session
        return headers

    async def _exchange(self, request: RpcRequest) -> bytes:
        headers = {**request.headers, **self._headers(request.method)}
        if self.version:
            response = await self._endpoint.send(
                "POST", self._url, headers, request.body, write=request.write
            )
        else:
            self._url, response = await self._endpoint.send_following_redirects(
                "POST", self._url, headers, request.body
            )
        if response.status != 200:
            async with response:
                return await self._read_error(response, request)
        if request.method == "initialize":
            self._session = response.headers.get(SESSION_HEADER) or None
            self.stateful = self._session is not None
        reader = MessageReader(self._on_message, shared=False)
        reply = reader.expect(request.id, request.cap)
        if _is_stream(response):
            await self._read_stream(response, reader, reply, request)
        else:
            async with response:
                while chunk := await next_chunk(response):
                    reader.add(chunk)
            reader.end()
        if not reply.done():
            raise Unanswered("sent something other than a JSON-RPC reply to the request")
        if isinstance(outcome := reply.result(), UpstreamError):
            raise outcome
        return outcome

    async def _read_error(self, response: aiohttp.ClientResponse, request: RpcRequest) -> bytes:
        """The JSON-RPC error that came with an error status, if it is the request's answer."""
        body = await short_body(response)
        error = status_error(response, body)
        if response.status in (*BUSY, 407):
            raise error
        with contextlib.suppress(Unanswered):
            if response.status != 404 or not self._session:
                named = decode(body, MESSAGE_HEAD).id == request.id or self.version is None
                if named and response.status not in (401, 403) and decode(body, ANY_RESPONSE).error:
                    return body
        # The specification asks for 404, but the TypeScript SDK's examples answer 400.
        session_ended = response.status == 404 or (
            response.status == 400 and b"session" in body.lower()
        )
        if self._session and session_ended:
            self.mark_lost("has ended the session")
            raise Unreachable("has ended the session")
        raise error

    async def _read_stream(
        self,
        response: aiohttp.ClientResponse,
        reader: MessageReader,
        reply: asyncio.Future[bytes | UpstreamError],
        request: RpcRequest,
    ) -> None:
        """Read events up to the reply. A stream with event ids is resumed, not sent again."""
        events = McpEventParser(reader)
        await self._read_events(response, events, reply)
        stalled, asked = 0, 0.0
        while not reply.done():
            if self.stateless_meta or not (last_id := events.last_id):
                raise ConnectionLost(_BROKEN)
            if stalled == MAX_STALLED_RESUMES:
                raise ConnectionLost(f"{_BROKEN}, and {stalled} resumes brought nothing new")
            await asyncio.sleep(max(asked, min(events.retry * 2**stalled, MAX_RETRY_AFTER)))
            reader.discard()
            events.discard()
            began, asked = time.monotonic(), 0.0
            try:
                await self._read_events(await self._resume(request, last_id), events, reply)
            except (ConnectionLost, RateLimited) as error:
                asked = error.retry_after or 0
                if asked > MAX_RETRY_AFTER or stalled + 1 == MAX_STALLED_RESUMES:
                    raise _not_resumed(error) from None
                stalled += 1
            except NotSent as error:
                raise _not_resumed(error) from None
            else:
                progress = events.last_id != last_id or time.monotonic() - began > _IDLE_STREAM
                stalled = 0 if progress else stalled + 1

    async def _read_events(
        self,
        response: aiohttp.ClientResponse,
        events: McpEventParser,
        reply: asyncio.Future[bytes | UpstreamError],
    ) -> None:
        """Read until the reply has arrived or the stream ends."""
        try:
            with contextlib.suppress(ConnectionLost):
                while not reply.done() and (chunk := await next_chunk(response)):
                    events.feed(chunk)
        except BaseException:
            response.close()
            raise
        if reply.done():
            self._release(response)
        else:
            response.close()

    async def _resume(self, request: RpcRequest, last_id: str) -> aiohttp.ClientResponse:
        """The rest of a request's stream. NotSent says only that the resume was refused."""
        headers = {**request.headers, **self._headers(), "Last-Event-ID": last_id}
        response = await self._endpoint.send("GET", self._url, headers)
        if response.status == 200 and _is_stream(response):
            return response
        response.close()
        if response.status == 200:
            raise NotSent(f"sent {response.content_type} instead of an event stream")
        error = status_error(response)
        # A server answers 409 until it notices that the old stream is closed.
        if response.status == 409:
            raise ConnectionLost(str(error))
        raise error if isinstance(error, ConnectionLost | NotSent) else NotSent(str(error))

    def _release(self, response: aiohttp.ClientResponse) -> None:
        """Reuse the TCP connection if its stream ends soon, without making the caller wait."""
        if response.content.is_eof():
            response.release()
        else:
            timer = asyncio.get_running_loop().call_later(1, response.close)
            response.content.on_eof(timer.cancel)

    async def _post(self, body: bytes) -> None:
        async with await self._endpoint.send("POST", self._url, self._headers(), body) as response:
            if response.status >= 300:
                raise status_error(response)

    def _send_cancellation(self, request: int) -> None:
        # Under the stateless protocol, closing the request's TCP connection has cancelled it.
        if not self.stateless_meta:
            super()._send_cancellation(request)

    async def _listen(self) -> bool:
        if self.stateless_meta:
            return await super()._listen()
        async with await self._endpoint.send("GET", self._url, self._headers()) as response:
            if response.status in BUSY:
                raise status_error(response)
            if response.status != 200 or not _is_stream(response):
                # A 404 may mean no such route or no such session: listing the tools will tell.
                self.on_update()
                return response.status == 409 or response.status >= 500
            self.on_update()
            events = McpEventParser(MessageReader(self._on_message, shared=True))
            while chunk := await next_chunk(response):
                events.feed(chunk)
        return True

    async def _close_transport(self) -> None:
        if self._session:
            with contextlib.suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(1):
                    (await self._endpoint.send("DELETE", self._url, self._headers())).close()
