"""Cut a server's byte stream into messages, holding no more than a caller has allowed."""

import asyncio
import re
from collections.abc import Callable
from typing import NamedTuple

from toolcell.limits import KIB, MIB
from toolcell.sse import MAX_FIELD, SseParser
from toolcell.upstream.errors import Broken, TooLarge, Unanswered, UpstreamError
from toolcell.upstream.messages import ADDRESS, Address, decode, reply_id

# Any message may be this long. Past it, a message must be a reply that somebody waits for.
FREE_SIZE = 64 * KIB
# How far a shared stream is read in search of the end of an oversize message.
MAX_SKIPPED = 256 * MIB

_EDGE = 128
# Tells a reply from a notification, or from a stray print on standard output.
_REPLY = re.compile(rb'\s*\{\s*(?:"jsonrpc"\s*:\s*"2\.0"\s*,\s*)?"(?:result|error)"')


class _Waiter(NamedTuple):
    future: asyncio.Future[bytes | UpstreamError]
    cap: int


class Inbox:
    """Collects the messages of one stream, and hands each reply to the request that awaits it.

    On a `shared` stream an oversize reply is skipped, so that it fails only its own request.
    `add` and `end` raise UpstreamError once the stream is of no more use.
    """

    def __init__(self, on_message: Callable[[Address], None], *, shared: bool) -> None:
        self._on_message = on_message
        self._shared = shared
        self._waiters: dict[int, _Waiter] = {}
        self.discard()

    def discard(self) -> None:
        """Drop what has arrived of the current message."""
        self._held = bytearray()
        self._size = 0
        self._cap = FREE_SIZE
        self._tail: bytes | None = None

    def expect(self, request: int, cap: int) -> asyncio.Future[bytes | UpstreamError]:
        """A future for this request's reply, or for the reason that there is none."""
        future: asyncio.Future[bytes | UpstreamError] = asyncio.get_running_loop().create_future()
        self._waiters[request] = _Waiter(future, cap)
        return future

    def forget(self, request: int) -> None:
        self._waiters.pop(request, None)

    def fail(self, reason: str) -> None:
        """Tell every waiting request that the stream has gone."""
        for request in list(self._waiters):
            self._settle(request, Broken(reason))

    def _settle(self, request: int | None, outcome: bytes | UpstreamError) -> None:
        waiter = None if request is None else self._waiters.pop(request, None)
        if waiter and not waiter.future.done():
            waiter.future.set_result(outcome)

    def _allowance(self) -> int:
        request = reply_id(bytes(self._held[:_EDGE]))
        caps = (waiter.cap for key, waiter in self._waiters.items() if request in (None, key))
        return max(caps, default=0)

    def add(self, piece: bytes) -> None:
        """Take the next bytes of the current message."""
        self._size += len(piece)
        if self._tail is not None:
            self._tail = (self._tail + piece[-_EDGE:])[-_EDGE:]
            if self._size > self._cap + MAX_SKIPPED:
                raise Broken("sent a message with no end")
            return
        self._held += piece
        if self._size > self._cap:
            self._cap = max(self._cap, self._allowance())
        if self._size > self._cap:
            if not self._shared:
                raise TooLarge("sent too large a reply")
            self._tail = bytes(self._held[-_EDGE:])
            self._held = self._held[:_EDGE]
            self._settle(reply_id(bytes(self._held)), TooLarge("sent too large a reply"))

    def end(self) -> None:
        """The current message is complete."""
        if not self._size:
            return
        frame, tail = bytes(self._held), self._tail
        self.discard()
        head = frame[:_EDGE]
        ending = (tail or frame[-_EDGE:]) if _REPLY.match(head) else b""
        if (request := reply_id(head, ending)) is not None:
            # The caller parses it, so a large reply is scanned once, and off the event loop.
            self._settle(request, frame if tail is None else TooLarge("sent too large a reply"))
        elif tail is None:
            self._route(frame)
        else:
            self._blame(frame, tail, TooLarge("sent too large a reply"))

    def _blame(self, head: bytes, tail: bytes, error: UpstreamError) -> None:
        """Fail the request whose reply this unreadable message was, if it was one."""
        if (request := reply_id(b"", tail)) is not None:
            self._settle(request, error)
        elif self._waiters and _REPLY.match(head):
            if self._shared:
                raise Broken(f"{error}, and it named no request")
            self._settle(next(iter(self._waiters)), error)

    def _route(self, frame: bytes) -> None:
        try:
            address = decode(frame, ADDRESS)
        except Unanswered as error:
            self._blame(frame[:_EDGE], frame[-_EDGE:], error)
            return
        if address.method is not None:
            self._on_message(address)
        elif isinstance(address.id, int):
            self._settle(address.id, frame)
        elif address.id is None and not self._shared:
            self._settle(next(iter(self._waiters), None), frame)
        else:
            self._settle(
                next((key for key in self._waiters if str(key) == address.id), None), frame
            )


class Events(SseParser):
    """An MCP event stream: messages go to an inbox, and an `endpoint` event to `on_endpoint`."""

    def __init__(self, inbox: Inbox, on_endpoint: Callable[[str], None] | None = None) -> None:
        super().__init__(self._add_data, self._end_event)
        self._inbox = inbox
        self._on_endpoint = on_endpoint
        self._endpoint = b""

    def _add_data(self, piece: bytes) -> None:
        if self.event in (b"", b"message"):
            self._inbox.add(piece)
        elif self.event == b"endpoint":
            self._endpoint = (self._endpoint + piece)[:MAX_FIELD]

    def _end_event(self) -> None:
        self._inbox.end()
        endpoint, self._endpoint = self._endpoint, b""
        if endpoint and self._on_endpoint:
            self._on_endpoint(endpoint.strip().decode("utf-8", "replace"))
