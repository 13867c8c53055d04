"""Reach a server over HTTP: connections, credentials, redirects and statuses."""

import contextlib
import io
import os

import aiohttp
from aiohttp.tracing import Trace
from multidict import CIMultiDict
from yarl import URL

from toolcell.limits import KIB, MIB
from toolcell.masking import Masker
from toolcell.policy import Server
from toolcell.proxies import proxy_for, proxy_refusal
from toolcell.retry_after import BUSY, read_retry_after
from toolcell.upstream.connection import Headers
from toolcell.upstream.errors import (
    ConnectionLost,
    NotSent,
    RateLimited,
    Unanswered,
    Unreachable,
    Unrecognized,
    UpstreamError,
)
from toolcell.upstream.messages import (
    ANY_RESPONSE,
    decode,
)
from toolcell.upstream.oauth import OAuthTokens, missing_scope

CONNECT_TIMEOUT = 10
SESSION_HEADER = "mcp-session-id"

# Statuses that say the request was not acted on. After any other, the tool may have run.
_REFUSALS = frozenset(
    {307, 308, 400, 401, 402, 403, 404, 405, 406, 410, 411, 413, 414, 415, 421, 431}
)
_TRANSPORT_HEADERS = frozenset(
    {"accept", "connection", "content-length", "content-type", "host", "transfer-encoding"}
)


def check_headers(headers: Headers) -> None:
    """Raise NotSent for a header that the transport sets itself, or a value that is not valid."""
    for name, value in headers.items():
        lower = name.lower()
        if lower in _TRANSPORT_HEADERS or (lower.startswith("mcp-") and lower != SESSION_HEADER):
            raise NotSent(f"cannot be sent a bound {name!r}: the transport sets that header")
        if not (name + value).isprintable():
            raise NotSent(f"was not called: the value for {name!r} cannot go in a header")


def status_error(response: aiohttp.ClientResponse, body: bytes = b"") -> UpstreamError:
    """The error for a failed request's HTTP status."""
    status = f"HTTP {response.status}"
    if response.status in BUSY:
        with contextlib.suppress(Unanswered):
            if (failure := decode(body, ANY_RESPONSE).error) and failure.message:
                status += f": {failure.message}"
        wait = read_retry_after(response.headers)
        if response.status == 429:
            return RateLimited(f"refused the request with {status}", retry_after=wait)
        return ConnectionLost(f"answered {status}", retry_after=wait)
    if response.status == 407:
        return Unreachable(f"cannot be reached: {proxy_refusal(407)}")
    if 300 <= response.status < 400:
        status += ", a redirect; put the final URL in the policy"
    elif response.status in (401, 403):
        status += missing_scope(response) or "; check the credentials in the policy"
    if response.status in _REFUSALS:
        kind = Unrecognized if response.status in (400, 404) else NotSent
        return kind(f"refused the request with {status}")
    return (ConnectionLost if response.status in (502, 504) else Unanswered)(f"answered {status}")


async def next_chunk(response: aiohttp.ClientResponse) -> bytes:
    """What has arrived of a body, or nothing at its end. Raises ConnectionLost."""
    try:
        return await response.content.readany()
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
        raise ConnectionLost("dropped the connection in the middle of a reply") from None


async def short_body(response: aiohttp.ClientResponse) -> bytes:
    """About the first 64 KiB of a body, which is enough for an error message."""
    body = b""
    with contextlib.suppress(ConnectionLost):
        while chunk := await next_chunk(response):
            body += chunk
            if len(body) > 64 * KIB:
                break
    return body


class _Connector(aiohttp.TCPConnector):
    """Raises Unreachable for every failure to connect, by way of a proxy too: nothing was sent."""

    async def connect(
        self, req: aiohttp.ClientRequest, traces: list[Trace], timeout: aiohttp.ClientTimeout
    ) -> aiohttp.connector.Connection:
        try:
            return await super().connect(req, traces, timeout)
        except aiohttp.ClientSSLError as error:
            raise Unreachable(f"cannot be reached over TLS: {error.__cause__}") from None
        except aiohttp.ClientHttpProxyError as error:
            wait = read_retry_after(error.headers or {}) if error.status in BUSY else None
            why = f"cannot be reached: {proxy_refusal(error.status)}"
            raise Unreachable(why, retry_after=wait) from None
        except TimeoutError:
            raise Unreachable(f"cannot be reached within {CONNECT_TIMEOUT}s") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            reason = "no connection"
            if isinstance(error, OSError):
                number = error.errno or 0
                reason = os.strerror(number) if number > 0 else error.strerror or reason
            way = " through the proxy" if req.proxy else ""
            raise Unreachable(f"cannot be reached{way}: {reason}") from None


class Endpoint:
    """The TCP pools and credentials that all of one server's MCP connections share."""

    def __init__(self, server: Server, masker: Masker) -> None:
        assert server.url
        self.url = URL(server.url)
        self._headers = CIMultiDict({"User-Agent": "toolcell"})
        self._headers.update(server.headers)
        self._tokens = OAuthTokens(server.url, server.oauth, masker) if server.oauth else None
        self._proxy = proxy_for(server.url)
        self._pooled = self._client(_Connector(limit=0))
        # A server may close a kept connection just as it is reused. A read is then sent again,
        # but a write's outcome would be unknown, so each write gets a new TCP connection.
        self._fresh = self._client(_Connector(limit=0, force_close=True))

    @staticmethod
    def _client(connector: aiohttp.TCPConnector) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connector,
            # A cookie would be state shared between tenants.
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
            read_bufsize=MIB // 4,
        )

    def resolve(self, base: URL, reference: str) -> URL:
        """A URL that the server named. Raises NotSent on another origin, to protect credentials."""
        with contextlib.suppress(ValueError):
            url = base.join(URL(reference))
            if (url.scheme, url.host, url.port) == (self.url.scheme, self.url.host, self.url.port):
                return url
        raise NotSent("pointed to another origin, which is not followed")

    async def send(
        self,
        method: str,
        url: URL,
        headers: Headers,
        body: bytes | None = None,
        *,
        write: bool = False,
    ) -> aiohttp.ClientResponse:
        """Send a request and return once the response's headers are in. Raises UpstreamError."""
        merged = self._headers.copy()
        merged.update(headers)
        if body is not None:
            merged["Content-Type"] = "application/json"
        client = self._fresh if write else self._pooled

        async def attempt(authorization: str = "") -> aiohttp.ClientResponse:
            if authorization:
                merged["Authorization"] = authorization
            # aiohttp writes a file in pieces, and warns of bytes this large.
            data = io.BytesIO(body) if body and len(body) > MIB else body
            try:
                return await client.request(
                    method, url, headers=merged, data=data, allow_redirects=False, proxy=self._proxy
                )
            except ValueError:
                raise NotSent("was not called: its URL or a header is not valid HTTP") from None
            except (aiohttp.ClientError, OSError):
                raise ConnectionLost("dropped the connection before it answered") from None

        if client.closed:
            raise NotSent("was disconnected")
        return await (self._tokens.send(attempt) if self._tokens else attempt())

    async def send_following_redirects(
        self, method: str, url: URL, headers: Headers, body: bytes | None = None
    ) -> tuple[URL, aiohttp.ClientResponse]:
        """Like `send`, and also returns the final URL. For a connection's first request only."""
        for _ in range(5):
            response = await self.send(method, url, headers, body)
            if response.status not in (307, 308) or "Location" not in response.headers:
                return url, response
            response.close()
            url = self.resolve(url, response.headers["Location"])
        raise NotSent("redirects too many times")

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()
