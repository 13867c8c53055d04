"""Parse server-sent events, from MCP servers and from the model server.

SSE libraries hold a whole event as text before they yield it, under one size cap for all. An MCP
reply has a cap of its own, and one that is too large must not end the stream. So this parser
passes data on as it arrives, and the caller bounds it.
"""

from collections.abc import AsyncGenerator, AsyncIterable, Callable

from toolcell.limits import KIB

MAX_FIELD = 8 * KIB


def feed_lines(chunk: bytes, add: Callable[[bytes], None], end: Callable[[], None]) -> None:
    """Call `add` with each piece of a line, and `end` at each line's end."""
    start = 0
    while (stop := chunk.find(b"\n", start)) >= 0:
        add(chunk[start:stop])
        end()
        start = stop + 1
    if start < len(chunk):
        add(chunk[start:])


class SseParser:
    """Calls `on_data` with each piece of an event's data, and `on_end` at each event's end.

    The data keeps the space after `data:` and each line's newline, which JSON ignores. `event` is
    the current event's name. `last_id`, of the last whole event, and `retry` (seconds) say how to
    resume the stream.
    """

    def __init__(self, on_data: Callable[[bytes], None], on_end: Callable[[], None]) -> None:
        self.last_id: str | None = None
        self.retry = 1.0
        self._on_data = on_data
        self._on_end = on_end
        self.discard()

    def discard(self) -> None:
        """Drop what has arrived of the current event, to go on with a resumed stream."""
        self.event = b""
        self._id = self.last_id
        self._line = b""
        self._in_data = False
        self._after_return = False

    def feed(self, chunk: bytes) -> None:
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        feed_lines(chunk, self._add, self._end_line)

    def _add(self, piece: bytes) -> None:
        if self._in_data:
            self._on_data(piece)
            return
        line = self._line + piece
        if (field := line.removeprefix(b"\xef\xbb\xbf")).startswith(b"data:"):
            self._in_data = True
            self._on_data(field[5:])
        else:
            self._line = line[:MAX_FIELD]

    def _end_line(self) -> None:
        line, self._line = self._line.removeprefix(b"\xef\xbb\xbf"), b""
        name, _, value = line.partition(b":")
        value = value.strip()
        if self._in_data:
            self._in_data = False
            self._on_data(b"\n")
        elif not line.strip():
            self.last_id = self._id
            self._on_end()
            self.event = b""
        elif name == b"event":
            self.event = value
        elif name == b"id" and value.isascii() and value.decode().isprintable():
            self._id = value.decode() or None
        elif name == b"retry" and value.isdigit():
            self.retry = min(max(int(value[:9]) / 1000, 0.05), 30)


async def read_events(chunks: AsyncIterable[bytes]) -> AsyncGenerator[bytes]:
    """The stripped data of each whole event that has any. The caller bounds the stream's size."""
    events = [bytearray()]
    parser = SseParser(lambda piece: events[-1].extend(piece), lambda: events.append(bytearray()))
    async for chunk in chunks:
        parser.feed(chunk)
        for event in events[:-1]:
            if data := event.strip():
                yield bytes(data)
        del events[:-1]
