"""One client's connection: a deadline for its headers, and a JSON error for invalid HTTP."""

import asyncio

from aiohttp import web

from toolcell.contract import Refused
from toolcell.http.options import ServeOptions
from toolcell.web import problem

MAX_HEADER = 8190


class HttpConnection(web.RequestHandler):
    """aiohttp alone would let headers trickle in for as long as a connection may stay idle."""

    __slots__ = ("_deadline", "_header_timeout")

    def __init__(self, server: web.Server, options: ServeOptions) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=options.keepalive,
            lingering_time=options.read_timeout,
            max_line_size=MAX_HEADER,
            max_field_size=MAX_HEADER,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]
        )
        self._header_timeout = options.read_timeout
        self._deadline: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._waiter is None or self._waiter.done():
            self._stop_waiting()
        elif data and self._deadline is None:
            self._deadline = self._loop.call_later(self._header_timeout, self.force_close)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _stop_waiting(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, ConnectionError):
            raise exc
        # aiohttp fails to encode its own refusal of an `Expect` header that is not UTF-8.
        if status >= 500 and not isinstance(exc, UnicodeError):
            return super().handle_error(request, status, exc, message)
        # aiohttp's own answer and log line quote the request, which may hold a token.
        detail = f"the request is not valid HTTP, or has a line over {MAX_HEADER} bytes"
        response = problem(Refused(400, detail))
        response.force_close()
        return response
