"""The client for the model server."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from opentelemetry.trace import SpanKind
from yarl import URL

from toolcell import tracing
from toolcell.bridge.completion import Chunk, Completion
from toolcell.bridge.errors import ChatError
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.steps import Accounting, ModelText
from toolcell.limits import show_size

_LONGEST_RETRY_WAIT = 5
_MODEL_FIELDS = ("id", "object", "created", "owned_by", "max_model_len")
_UNREADABLE = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)
_chunk = msgspec.json.Decoder(Chunk)


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class ModelServer:
    """An OpenAI-compatible server. Every method raises only ChatError, without the key in it."""

    def __init__(self, options: BridgeOptions) -> None:
        self._options = options
        url = URL(options.model_url)
        self._base = url.with_path(url.path.rstrip("/") or "/v1", keep_query=True)
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def models(self) -> list[dict[str, Any]]:
        try:
            async with asyncio.timeout(30), self._send("GET", "models") as response:
                models = msgspec.json.decode(await self._read(response), type=_Models)
        except TimeoutError:
            raise ChatError(504, "The model server did not list its models in 30s") from None
        return [{k: model[k] for k in _MODEL_FIELDS if k in model} for model in models.data]

    async def complete(
        self, body: dict[str, Any], bill: Accounting, show: Callable[[ModelText], bool]
    ) -> Completion:
        """One whole reply. `show` gets streamed text, and says whether the caller saw it."""
        read, written = bill.input_tokens, bill.output_tokens
        failure = "failed"
        with tracing.span("chat", SpanKind.CLIENT) as span:
            try:
                completion = await self._complete(body, bill, show)
                failure = ""
                return completion
            finally:
                about: dict[str, str | float] = {
                    "gen_ai.request.model": str(body.get("model"))[:200],
                    "gen_ai.usage.input_tokens": bill.input_tokens - read,
                    "gen_ai.usage.output_tokens": bill.output_tokens - written,
                }
                tracing.describe(span, about, failure)

    async def _complete(
        self, body: dict[str, Any], bill: Accounting, show: Callable[[ModelText], bool]
    ) -> Completion:
        data = msgspec.json.encode(body)
        shown = False
        attempt = 0
        while True:
            completion = Completion()
            started = time.monotonic()
            try:
                async with (
                    self._send("POST", "chat/completions", data) as response,
                    aclosing(self._chunks(response)) as chunks,
                ):
                    async for chunk in chunks:
                        if chunk.error:
                            raise self._error(502, chunk.error)
                        for piece in completion.add(chunk):
                            shown |= bool(body.get("stream")) and show(piece)
                if completion.finish_reason is None:
                    raise ChatError(502, "The model server's reply ended before it was complete")
                bill.turns += 1
                return completion
            except ChatError as error:
                # A model call changes nothing, but text that was shown cannot be taken back.
                wait = error.retry_after or 0.25 * 2**attempt * random.uniform(0.5, 1)
                spent = attempt >= self._options.retries or wait > _LONGEST_RETRY_WAIT
                if shown or spent or not error.retry:
                    raise
            finally:
                bill.model_ms += (time.monotonic() - started) * 1000
                _count(bill, completion)
            attempt += 1
            bill.retries += 1
            await asyncio.sleep(wait)

    @asynccontextmanager
    async def _send(
        self, method: str, path: str, data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        headers = {"Content-Type": "application/json", **tracing.trace_headers()}
        if self._options.model_key:
            headers["Authorization"] = f"Bearer {self._options.model_key}"
        url = (self._base / path).with_query(self._base.query)
        try:
            async with self._session.request(
                method, url, data=data, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise await self._failure(response)
                yield response
        # The library's own messages can quote the URL and the request's headers.
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            problem = f"The model server cannot be reached ({type(error).__name__})"
            raise ChatError(502, problem, code="model_unreachable") from None
        except (aiohttp.ClientError, HttpProcessingError, ConnectionError) as error:
            problem = f"The model server's reply broke off ({type(error).__name__})"
            raise ChatError(502, problem) from None
        except _UNREADABLE as error:
            problem = f"The model server's reply is malformed: {self._mask(str(error))[:200]}"
            raise ChatError(502, problem) from None

    async def _pieces(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        size = 0
        async for piece in response.content.iter_any():
            size += len(piece)
            if size > self._options.max_reply:
                limit = show_size(self._options.max_reply)
                raise ChatError(502, f"The model server's reply is over {limit}", retry=False)
            yield piece

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        return b"".join([piece async for piece in self._pieces(response)])

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncGenerator[Chunk]:
        if response.content_type != "text/event-stream":
            yield _chunk.decode(await self._read(response))
            return
        unended = bytearray()
        data: list[bytes] = []
        async for piece in self._pieces(response):
            unended += piece
            if b"\n" not in piece:
                continue
            *lines, unended = unended.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    data.append(bytes(line[5:].strip()))
                elif not line.strip() and data:
                    event, data = b"\n".join(data), []
                    if event == b"[DONE]":
                        return
                    if event:
                        yield _chunk.decode(event)

    async def _failure(self, response: aiohttp.ClientResponse) -> ChatError:
        status = response.status
        if status in (401, 403):
            # The caller's token is not at fault, and such a body may quote a part of the key.
            problem = f"The model server refused the bridge's key ({status}); check the model key"
            return ChatError(502, problem, code="model_key_refused", retry=False)
        if status < 400:
            problem = f"The model server answered {status}; check the model URL"
            return ChatError(502, problem, retry=False)
        try:
            body = msgspec.json.decode(await self._read(response), type=dict[str, Any])
        except _UNREADABLE:
            body = {}
        error = self._error(status, body.get("error") or body)
        wait = response.headers.get("Retry-After", "")
        error.retry_after = int(wait) if wait.isdecimal() and len(wait) < 7 else None
        return error

    def _error(self, status: int, detail: object) -> ChatError:
        fields: dict[str, Any] = detail if isinstance(detail, dict) else {"message": detail}
        text = {k: self._mask(v)[:2000] for k, v in fields.items() if isinstance(v, str)}
        code = fields["code"] if type(fields.get("code")) is int else text.get("code")
        # An error inside a stream has no status but its code.
        if status == 502 and code in (400, 404, 413, 422, 429):
            status = int(code)
        message = text.get("message") or text.get("detail") or f"The model server answered {status}"
        return ChatError(status, message, kind=text.get("type"), param=text.get("param"), code=code)

    def _mask(self, text: str) -> str:
        key = self._options.model_key
        return text.replace(key, "***") if key else text


def _count(bill: Accounting, completion: Completion) -> None:
    tokens = completion.tokens
    if tokens is None:
        if completion.finish_reason or completion.calls or any(completion.text.values()):
            bill.warn("usage_incomplete", "The model server left a call's tokens uncounted.")
        return
    bill.input_tokens += tokens.prompt_tokens
    bill.output_tokens += tokens.completion_tokens
    bill.peak_context = max(bill.peak_context, tokens.prompt_tokens + tokens.completion_tokens)
    if tokens.prompt_tokens_details:
        bill.cached_tokens += tokens.prompt_tokens_details.cached_tokens or 0
    if tokens.completion_tokens_details:
        bill.reasoning_tokens += tokens.completion_tokens_details.reasoning_tokens or 0
