"""Streamable HTTP: each request is a POST, answered as JSON or as an event stream."""

import asyncio
import contextlib

import aiohttp

from toolcell.upstream.endpoint import (
    SESSION_HEADER,
    Endpoint,
    check_headers,
    next_chunk,
    short_body,
    status_error,
)
from toolcell.upstream.errors import Broken, NotSent, Unanswered, Unreachable, UpstreamError
from toolcell.upstream.framing import Events, Inbox
from toolcell.upstream.link import Headers, Link, Outgoing
from toolcell.upstream.messages import ADDRESS, ANY_RESPONSE, decode

_EVENT_STREAM = "text/event-stream"


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith(_EVENT_STREAM)


class StreamableLink(Link):
    """A negotiated protocol version and, with a stateful server, a session."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._url = endpoint.url
        self._session: str | None = None

    @property
    def private(self) -> bool:
        return self._session is not None

    def check_headers(self, headers: Headers) -> None:
        check_headers(headers)
        if self._session and any(name.lower() == SESSION_HEADER for name in headers):
            raise NotSent(
                f"issues its own {SESSION_HEADER}, so the policy cannot bind that header;"
                " bind another header or an argument"
            )

    async def open(self) -> None:
        pass

    def _headers(self, method: str | None = None) -> dict[str, str]:
        headers = {"Accept": f"application/json, {_EVENT_STREAM}"}
        if self.version:
            headers["mcp-protocol-version"] = self.version
        if self.envelope and method:
            headers["mcp-method"] = method
        if self._session:
            headers[SESSION_HEADER] = self._session
        return headers

    async def _exchange(self, request: Outgoing) -> bytes:
        headers = {**request.headers, **self._headers(request.method)}
        if self.version:
            response = await self._endpoint.send(
                "POST", self._url, headers, request.body, write=request.write
            )
        else:
            self._url, response = await self._endpoint.find(
                "POST", self._url, headers, request.body
            )
        if response.status != 200:
            async with response:
                return await self._explain(response, request)
        if request.method == "initialize":
            self._session = response.headers.get(SESSION_HEADER) or None
        inbox = Inbox(self._on_message, shared=False)
        reply = inbox.expect(request.id, request.cap)
        if _is_stream(response):
            await self._follow(response, inbox, reply, request)
        else:
            async with response:
                while chunk := await next_chunk(response):
                    inbox.add(chunk)
            inbox.end()
        if not reply.done():
            raise Unanswered("sent something other than a JSON-RPC reply to the request")
        if isinstance(outcome := reply.result(), UpstreamError):
            raise outcome
        return outcome

    async def _explain(self, response: aiohttp.ClientResponse, request: Outgoing) -> bytes:
        """The JSON-RPC error that came with an error status, if it is the request's answer."""
        body = await short_body(response)
        error = status_error(response)
        with contextlib.suppress(Unanswered):
            if response.status != 404 or not self._session:
                named = decode(body, ADDRESS).id == request.id or self.version is None
                if named and response.status not in (401, 403) and decode(body, ANY_RESPONSE).error:
                    return body
        # The specification asks for 404, but the TypeScript SDK's examples answer 400.
        forgotten = response.status == 404 or (
            response.status == 400 and b"session" in body.lower()
        )
        if self._session and forgotten:
            self.lose("has ended the session")
            raise Unreachable("has ended the session")
        raise error

    async def _follow(
        self,
        response: aiohttp.ClientResponse,
        inbox: Inbox,
        reply: asyncio.Future[bytes | UpstreamError],
        request: Outgoing,
    ) -> None:
        """Read events up to the reply. A stream with event ids is resumed, not sent again."""
        while True:
            events = Events(inbox)
            try:
                with contextlib.suppress(Broken):
                    while not reply.done() and (chunk := await next_chunk(response)):
                        events.feed(chunk)
            except BaseException:
                response.close()
                raise
            if reply.done():
                self._release(response)
                return
            response.close()
            if self.envelope or not events.last_id:
                raise Broken("closed the connection before it answered")
            await asyncio.sleep(events.retry)
            inbox.discard()
            headers = {**request.headers, **self._headers(), "Last-Event-ID": events.last_id}
            try:
                response = await self._endpoint.send("GET", self._url, headers)
            except NotSent:
                raise Broken("went away before it answered") from None

    def _release(self, response: aiohttp.ClientResponse) -> None:
        """Keep the connection for reuse if its stream ends soon, without making the caller wait."""
        if response.content.is_eof():
            response.release()
        else:
            timer = asyncio.get_running_loop().call_later(1, response.close)
            response.content.on_eof(timer.cancel)

    async def _post(self, body: bytes) -> None:
        async with await self._endpoint.send("POST", self._url, self._headers(), body) as response:
            if response.status >= 300:
                raise status_error(response)

    def _abandon(self, request: int) -> None:
        # Under the stateless protocol, hanging up was the signal.
        if not self.envelope:
            super()._abandon(request)

    async def _listen(self) -> bool:
        if self.envelope:
            return await super()._listen()
        async with await self._endpoint.send("GET", self._url, self._headers()) as response:
            if response.status != 200 or not _is_stream(response):
                # A 404 may mean no such route or no such session: listing the tools will tell.
                self.on_news()
                return response.status == 409 or response.status >= 500
            self.on_news()
            events = Events(Inbox(self._on_message, shared=True))
            while chunk := await next_chunk(response):
                events.feed(chunk)
        return True

    async def _shut(self) -> None:
        if self._session:
            with contextlib.suppress(UpstreamError, TimeoutError):
                async with asyncio.timeout(1):
                    (await self._endpoint.send("DELETE", self._url, self._headers())).close()
