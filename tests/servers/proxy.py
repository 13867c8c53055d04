"""A forward proxy on loopback. It resolves no name: every request goes to that port on loopback."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Proxy:
    """`seen` holds each connection's first request, up to its body.

    If `refusal` is set, a new connection gets those bytes and is closed.
    """

    def __init__(self):
        self.address = ""
        self.seen = []
        self.refusal = None
        self.tasks = set()

    def refuse(self, status, headers=""):
        head = f"HTTP/1.1 {status} No\r\nContent-Length: 0\r\nConnection: close\r\n{headers}\r\n"
        self.refusal = head.encode()

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        ended = (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            head = await reader.readuntil(b"\r\n\r\n")
            self.seen.append(head.decode())
            if self.refusal is not None:
                writer.write(self.refusal)
                writer.write_eof()
                await reader.read()
                return
            method, target = head.decode().split()[:2]
            port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
            replies, server = await asyncio.open_connection("127.0.0.1", port)
            if method == "CONNECT":
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                server.write(head)
            await asyncio.gather(copy(reader, server), copy(replies, writer))


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)


@contextlib.asynccontextmanager
async def proxying():
    proxy = Proxy()
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as server:
        proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            for task in proxy.tasks:
                task.cancel()
            await asyncio.gather(*proxy.tasks)
