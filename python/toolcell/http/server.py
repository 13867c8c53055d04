"""Listen, and stop without dropping a run that has begun."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Callable

import structlog
from aiohttp import web
from yarl import URL

from toolcell.http.app import create_app
from toolcell.http.connection import HttpConnection
from toolcell.http.options import ServeOptions
from toolcell.service import Toolcell

# Time for the last answers to be written once the runs have ended.
_FLUSH = 2.0
_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = structlog.get_logger()


class _Listener:
    def __init__(self, cell: Toolcell, options: ServeOptions) -> None:
        self._options = options
        self._runner = web.AppRunner(create_app(cell, options), shutdown_timeout=options.drain + 10)

    async def open(self) -> str:
        options = self._options
        await self._runner.setup()
        server = self._runner.server
        assert server is not None
        self._server = server
        try:
            self._socket = await asyncio.get_running_loop().create_server(
                lambda: HttpConnection(server, options),
                options.host,
                options.port,
                backlog=2048,
                reuse_port=options.reuse_port or None,
            )
        except BaseException:
            await self._runner.cleanup()
            raise
        host, port = self._socket.sockets[0].getsockname()[:2]
        return str(URL.build(scheme="http", host=host, port=port))

    def hang_up(self) -> None:
        for connection in self._server.connections:
            if connection.transport is not None:
                connection.transport.abort()

    async def close(self, grace: float) -> None:
        self._socket.close()
        deadline = asyncio.get_running_loop().call_later(grace, self.hang_up)
        try:
            await self._runner.cleanup()
        finally:
            deadline.cancel()


@contextlib.asynccontextmanager
async def listening(cell: Toolcell, options: ServeOptions) -> AsyncIterator[str]:
    """Serve a started `cell` for the length of the block, and give its URL. Raises OSError."""
    listener = _Listener(cell, options)
    url = await listener.open()
    try:
        yield url
    finally:
        await listener.close(_FLUSH)


async def serve(
    cell: Toolcell, options: ServeOptions, on_ready: Callable[[str], None] | None = None
) -> None:
    """Serve a started `cell` until SIGTERM or SIGINT, then drain. A second signal ends the wait.

    `on_ready` gets the URL. Raises OSError if the address cannot be used.
    """
    loop = asyncio.get_running_loop()
    listener = _Listener(cell, options)
    url = await listener.open()
    stop = asyncio.Event()
    hurried: asyncio.Task[None] | None = None

    def on_signal() -> None:
        nonlocal hurried
        if stop.is_set() and hurried is None:
            hurried = loop.create_task(cell.drain(0))
            loop.call_later(_FLUSH, listener.hang_up)
        stop.set()

    for number in _SIGNALS:
        loop.add_signal_handler(number, on_signal)
    deadline = 0.0
    try:
        log.info("listening", url=url)
        if on_ready is not None:
            on_ready(url)
        await stop.wait()
        log.info("draining", seconds=options.drain)
        deadline = time.monotonic() + options.drain
        # The port stays open meanwhile, so that callers get a 503 to retry on, not a reset.
        await cell.drain(options.drain)
    finally:
        await listener.close(max(deadline - time.monotonic(), _FLUSH))
        if hurried is not None:
            await hurried
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
