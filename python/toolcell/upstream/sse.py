"""The 2024 HTTP+SSE transport: messages go up as POSTs, and all replies come down one GET."""

import asyncio
from collections.abc import Mapping

import aiohttp
from yarl import URL

from toolcell.upstream.endpoint import Endpoint, check_headers, next_chunk, short_body, status_error
from toolcell.upstream.errors import NotSent, Unreachable, UpstreamError
from toolcell.upstream.framing import Events
from toolcell.upstream.link import Headers, Outgoing, SharedStream


class SseLink(SharedStream):
    """The event stream, and the address that it named for messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._messages: URL | None = None
        self._stream: aiohttp.ClientResponse | None = None
        self._settled = asyncio.Event()

    @property
    def private(self) -> bool:
        return True

    def check_headers(self, headers: Headers) -> None:
        check_headers(headers)

    async def open(self) -> None:
        accept = {"Accept": "text/event-stream", "Cache-Control": "no-store"}
        url, self._stream = await self._endpoint.find("GET", self._endpoint.url, accept)
        if self._stream.status != 200:
            raise status_error(self._stream)
        self._soon(self._read(url, self._stream))
        await self._settled.wait()
        if self.lost:
            raise NotSent(self.lost)

    async def _read(self, url: URL, stream: aiohttp.ClientResponse) -> None:
        def on_endpoint(reference: str) -> None:
            self._messages = self._messages or self._endpoint.resolve(url, reference)
            self._settled.set()

        events = Events(self._inbox, on_endpoint)
        reason = "closed its event stream"
        try:
            while chunk := await next_chunk(stream):
                events.feed(chunk)
        except UpstreamError as error:
            reason = str(error)
        finally:
            stream.close()
            self._break(reason)
            self._settled.set()

    async def _send(self, request: Outgoing) -> None:
        await self._post(request.body, request.headers, request.write)

    async def _post(
        self, body: bytes, headers: Mapping[str, str] = {}, write: bool = False
    ) -> None:
        assert self._messages
        sent = self._endpoint.send("POST", self._messages, headers, body, write=write)
        async with await sent as response:
            await short_body(response)
            if response.status in (404, 410):
                self.lose("has ended the session")
                raise Unreachable("has ended the session")
            if response.status >= 300:
                raise status_error(response)

    async def _shut(self) -> None:
        self._break("was disconnected")
        if self._stream:
            self._stream.close()
