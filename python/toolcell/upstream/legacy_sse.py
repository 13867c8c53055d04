"""The 2024 HTTP+SSE transport: messages are POSTed, and all replies arrive on one GET."""

import asyncio
from collections.abc import Mapping

import aiohttp
from yarl import URL

from toolcell.upstream.connection import Headers, RpcRequest, SharedStreamConnection
from toolcell.upstream.errors import NotSent, Unreachable, UpstreamError
from toolcell.upstream.http import Endpoint, check_headers, next_chunk, short_body, status_error
from toolcell.upstream.messages import McpEventParser


class SseConnection(SharedStreamConnection):
    """The event stream, and the URL that it named for messages."""

    stateful = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._messages: URL | None = None
        self._stream: aiohttp.ClientResponse | None = None
        self._ready = asyncio.Event()

    def check_headers(self, headers: Headers) -> None:
        check_headers(headers)

    async def open(self) -> None:
        accept = {"Accept": "text/event-stream", "Cache-Control": "no-store"}
        url, self._stream = await self._endpoint.send_following_redirects(
            "GET", self._endpoint.url, accept
        )
        if self._stream.status != 200:
            raise status_error(self._stream)
        self._spawn(self._read(url, self._stream))
        await self._ready.wait()
        if self.lost:
            raise NotSent(self.lost)

    async def _read(self, url: URL, stream: aiohttp.ClientResponse) -> None:
        def on_endpoint(reference: str) -> None:
            self._messages = self._messages or self._endpoint.resolve(url, reference)
            self._ready.set()

        events = McpEventParser(self._reader, on_endpoint)
        reason = "closed its event stream"
        try:
            while chunk := await next_chunk(stream):
                events.feed(chunk)
        except UpstreamError as error:
            reason = str(error)
        finally:
            stream.close()
            self._fail_all(reason)
            self._ready.set()

    async def _send(self, request: RpcRequest) -> None:
        await self._post(request.body, request.headers, request.write)

    async def _post(
        self, body: bytes, headers: Mapping[str, str] = {}, write: bool = False
    ) -> None:
        assert self._messages
        sent = self._endpoint.send("POST", self._messages, headers, body, write=write)
        async with await sent as response:
            answer = await short_body(response)
            if response.status in (404, 410):
                self.mark_lost("has ended the session")
                raise Unreachable("has ended the session")
            if response.status >= 300:
                raise status_error(response, answer)

    async def _close_transport(self) -> None:
        self._fail_all("was disconnected")
        if self._stream:
            self._stream.close()
