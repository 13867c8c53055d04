"""One server: keep it connected and listed, and decide what may be sent again."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import structlog

from toolcell.limits import KIB, show_size
from toolcell.masking import Masker
from toolcell.policy import Server
from toolcell.upstream.errors import (
    Broken,
    Misunderstood,
    NotSent,
    TooLarge,
    Unanswered,
    Unreachable,
    UpstreamError,
)
from toolcell.upstream.framing import FREE_SIZE
from toolcell.upstream.handshake import establish
from toolcell.upstream.link import Headers, Link
from toolcell.upstream.links import Links
from toolcell.upstream.listing import Listing, list_tools, parse_tools
from toolcell.upstream.results import Reply, read_reply
from toolcell.upstream.stdio import StdioLink

if TYPE_CHECKING:
    from toolcell.upstream.endpoint import Endpoint

log = structlog.get_logger("toolcell.upstream")

LIST_TIMEOUT = 30.0
# SDKs send a value twice, as structured content and as indented, escaped text.
WIRE_FACTOR = 4

_OFF_LOOP_SIZE = 256 * KIB
_RELIST_GAP = 0.1
_MAX_BACKOFF = 10.0
_SILENCES_WHILE_BUSY = 3


async def _persist(send: Callable[[], Awaitable[bytes]]) -> bytes:
    """Send a read, and once more if it is cut off. Finding the connection gone costs no try."""
    broken: Broken | None = None
    redialled = False
    while True:
        try:
            return await send()
        except Broken as error:
            if broken:
                raise
            broken = error
        except NotSent as error:
            if redialled or not isinstance(error, Unreachable):
                raise broken or error from None
            redialled = True


class Upstream:
    """A server, which policies may share. `down` says what is wrong with it, if anything is."""

    def __init__(self, server: Server, relist: float) -> None:
        self.listing: Listing | None = None
        self.down: str | None = f"server {server.name!r} is still connecting"
        self.tried = asyncio.Event()
        self._server = server
        self._masker = Masker(())
        self._relist = relist
        self._owners: list[Callable[[], None]] = []
        self._links = Links(self._dial)
        self._endpoint: Endpoint | None = None
        self._news = asyncio.Event()
        self._silences = 0
        self._keeper = asyncio.create_task(self._keep())

    def acquire(self, on_change: Callable[[], None], secrets: Iterable[str]) -> None:
        """Add an owner: its secrets are masked, and it is told when the tools change."""
        self._masker.add_secrets(secrets)
        if self.listing:
            self._set_listing(self.listing)
        self._owners.append(on_change)

    def _new_link(self) -> Link:
        if self._server.transport == "stdio":
            return StdioLink(self._server, self._masker)
        # aiohttp is slow to import, and a policy of stdio servers has no use for it.
        from toolcell.upstream.endpoint import Endpoint
        from toolcell.upstream.sse import SseLink
        from toolcell.upstream.streamable import StreamableLink

        try:
            self._endpoint = self._endpoint or Endpoint(self._server, self._masker)
        except ValueError as error:
            raise NotSent(f"has settings that cannot be used: {error}") from None
        return (SseLink if self._server.transport == "sse" else StreamableLink)(self._endpoint)

    async def _dial(self, main: bool) -> Link:
        link = self._new_link()
        # A tenant gets its own link only from a server already known to be an older one.
        await establish(link, probe=main and self._server.protocol == "auto")
        if main:
            try:
                await self._list(link)
            except UpstreamError as error:
                await link.close()
                raise NotSent(str(error)) from None
            except BaseException:
                await link.close()
                raise
            link.on_news = self._news.set
            link.watch()
        return link

    async def _list(self, link: Link) -> None:
        try:
            async with asyncio.timeout(LIST_TIMEOUT):
                listing = await list_tools(link, self.listing, self._masker)
        except TimeoutError:
            # A server that runs one call at a time is silent while it works, but not for ever.
            self._silences += 1
            reason = f"did not list its tools within {LIST_TIMEOUT:g}s"
            if not link.users or self._silences >= _SILENCES_WHILE_BUSY:
                link.lose(reason)
            raise Unanswered(reason) from None
        self._silences = 0
        self._report(None)
        self._set_listing(listing)

    def _set_listing(self, listing: Listing) -> None:
        if listing.secrets != self._masker.secrets:
            listing = parse_tools(listing.definitions, listing.stateless, self._masker)
        known, self.listing = self.listing, listing
        if listing is known:
            return
        for problem in listing.skipped[:10]:
            log.warning("tool_skipped", server=self._server.name, why=self._masker.line(problem))
        if known is None or known.tools != listing.tools:
            for on_change in self._owners:
                on_change()

    def _report(self, error: UpstreamError | None) -> None:
        down = str(self._named(error)) if error else None
        if down and down != self.down:
            log.warning("server_down", server=self._server.name, why=down)
        elif not down and self.down and self.tried.is_set():
            log.info("server_up", server=self._server.name)
        self.down = down

    async def _keep(self) -> None:
        backoff = _RELIST_GAP
        link = None
        while True:
            self._news.clear()
            self._links.sweep()
            try:
                link = await self._links.get(None)
                # A link is listed as it opens, but one that a call opened may have had news since.
                if self.tried.is_set():
                    await self._list(link)
                backoff = _RELIST_GAP
            except UpstreamError as error:
                self._report(error)
                backoff = min(backoff * 2, _MAX_BACKOFF, max(self._relist, _RELIST_GAP))
                if link and not link.lost and isinstance(error, Unreachable | Misunderstood):
                    link.lose(str(error))
            self.tried.set()
            await asyncio.sleep(min(backoff, self._relist))
            if not self.down:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._relist - backoff):
                        await self._news.wait()

    def _named(self, error: UpstreamError) -> UpstreamError:
        kind = next(kind for kind in (NotSent, TooLarge, Unanswered) if isinstance(error, kind))
        return kind(f"server {self._server.name!r} {self._masker.line(str(error))}")

    async def connect(self, tenant: str | None) -> None:
        try:
            await self._links.get(tenant)
        except UpstreamError as error:
            raise self._named(error) from None

    async def probe(self) -> None:
        async def relist() -> bytes:
            await self._list(await self._links.get(None))
            return b""

        await _persist(relist)

    async def call(
        self,
        params: dict[str, Any],
        *,
        write: bool,
        headers: Headers,
        tenant: str | None,
        parse: bool,
        max_bytes: int,
    ) -> Reply:
        send = functools.partial(self._send, params, write, headers, tenant, max_bytes)
        try:
            frame = await (send() if write else _persist(send))
            assert self.listing
            wrapped = self.listing.is_wrapped(params["name"])
            read = functools.partial(
                read_reply, frame, wrapped=wrapped, parse=parse, masker=self._masker
            )
            reply = read() if len(frame) < _OFF_LOOP_SIZE else await asyncio.to_thread(read)
            if reply.error is None and len(reply.value) > max_bytes:
                raise TooLarge
        except TooLarge:
            raise self._named(TooLarge(f"sent a result over {show_size(max_bytes)}")) from None
        except UpstreamError as error:
            if isinstance(error, Broken | Unreachable):
                self._news.set()
            raise self._named(error) from None
        return reply

    async def _send(
        self,
        params: Mapping[str, Any],
        write: bool,
        headers: Headers,
        tenant: str | None,
        max_bytes: int,
    ) -> bytes:
        link = await self._links.get(tenant)
        assert self.listing
        if headers:
            link.check_headers(headers)
        if link.envelope and self._server.transport == "http":
            try:
                routing = self.listing.routing_headers(params["name"], params["arguments"])
            except UnicodeEncodeError:
                raise NotSent("was not called: an argument holds a lone surrogate") from None
            headers = {**headers, **routing}
        cap = WIRE_FACTOR * max_bytes + FREE_SIZE
        with link.in_use():
            return await link.request("tools/call", params, headers=headers, cap=cap, write=write)

    async def release(self, on_change: Callable[[], None]) -> None:
        """Remove an owner, and disconnect if it was the last."""
        self._owners.remove(on_change)
        if self._owners:
            return
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        await self._links.close()
        if self._endpoint:
            await self._endpoint.close()
