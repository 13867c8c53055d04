"""The bridge's HTTP routes, which answer with OpenAI's completion objects and stream events."""

import asyncio
import os
import time
from typing import Any

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from toolcell.bridge.chat import calls_of, parse_chat
from toolcell.bridge.loop import Bridge
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.steps import Answer, ChatError, ModelText, Step
from toolcell.service import Toolcell
from toolcell.web import Problem, grant_of, json_response, read_json, selection

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def mount(app: web.Application, cell: Toolcell, options: BridgeOptions) -> None:
    """Add `/v1/chat/completions` and `/v1/models` to `app`."""
    bridge = Bridge(cell, options)

    async def models(request: web.Request) -> web.Response:
        try:
            found = await bridge.models(grant=grant_of(request, "execute"))
        except ChatError as error:
            return _failure(error)
        return json_response({"object": "list", "data": found})

    async def completions(request: web.Request) -> web.StreamResponse:
        try:
            return await _complete(bridge, request)
        except ChatError as error:
            return _failure(error)

    async def close(_: web.Application) -> None:
        await bridge.close()

    app.router.add_get("/v1/models", models)
    app.router.add_post("/v1/chat/completions", completions)
    app.middlewares.insert(0, _openai_errors)
    app.on_cleanup.append(close)


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The service's own refusals, such as a 401, in the shape that OpenAI clients read."""
    response = await handler(request)
    if request.path.startswith("/v1/") and response.content_type == "application/problem+json":
        assert isinstance(response, web.Response) and isinstance(response.body, bytes)
        problem = msgspec.json.decode(response.body, type=Problem)
        error = ChatError(problem.status, problem.detail, param=problem.field)
        response.body = msgspec.json.encode(error.body())
        response.content_type = "application/json"
    return response


def _failure(error: ChatError) -> web.Response:
    response = json_response(error.body(), status=error.status)
    if not error.retry:
        response.headers["x-should-retry"] = "false"
    elif error.retry_after is not None or error.status in (429, 503):
        response.headers[hdrs.RETRY_AFTER] = str(error.retry_after or 1)
    return response


async def _complete(bridge: Bridge, request: web.Request) -> web.StreamResponse:
    grant = grant_of(request, "execute")
    policy, session, mode = selection(request)
    body = await read_json(request, dict[str, Any], max_bytes=bridge.options.max_request)
    chat = parse_chat(body)
    encoder = ResponseEncoder(body["model"])
    texts: asyncio.Queue[ModelText | None] = asyncio.Queue()

    def emit(step: Step) -> None:
        if isinstance(step, ModelText):
            texts.put_nowait(step)

    # OpenAI's clients count their own retries in this header.
    retried = request.headers.get("x-stainless-retry-count", "0") != "0"
    answering = bridge.answer(
        chat, emit, grant=grant, policy=policy, session=session, mode=mode, retried=retried
    )
    if not chat.stream:
        return json_response(encoder.completion(await answering))
    work = asyncio.create_task(answering)
    work.add_done_callback(lambda _: texts.put_nowait(None))
    try:
        stream = _ChatStream(request, encoder)
        await stream.relay(texts, bridge.options.keepalive)
        return await stream.end(work, include_usage=chat.include_usage)
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)


def _event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class ResponseEncoder:
    """Encodes one response. All of its chunks have the same id, time and model."""

    def __init__(self, model: str) -> None:
        id = f"chatcmpl-{os.urandom(12).hex()}"
        self._shared = {"id": id, "created": int(time.time()), "model": model}

    def completion(self, answer: Answer) -> dict[str, Any]:
        choice = {
            "index": 0,
            "message": answer.message,
            "logprobs": None,
            "finish_reason": answer.finish_reason,
        }
        return self._shared | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": answer.accounting.usage(),
            "toolcell": answer.accounting,
        }

    def delta(self, delta: dict[str, Any], finish: str | None = None, **extra: object) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return self._chunk([choice], extra)

    def ending(self, answer: Answer, *, include_usage: bool) -> bytes:
        """The events that follow a stream's text."""
        calls = enumerate(calls_of(answer.message))
        events = [self.delta({"tool_calls": [{"index": i, **call}]}) for i, call in calls]
        events.append(self.delta({}, answer.finish_reason, toolcell=answer.accounting))
        if include_usage:
            events.append(self._chunk([], {"usage": answer.accounting.usage()}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], extra: dict[str, object]) -> bytes:
        return _event(
            self._shared | {"object": "chat.completion.chunk", "choices": choices} | extra
        )


class _ChatStream:
    """Sends the headers with the first event, so that an early failure keeps its HTTP status."""

    def __init__(self, request: web.Request, encoder: ResponseEncoder) -> None:
        self._request = request
        self._encoder = encoder
        self._response = web.StreamResponse(headers=_STREAM_HEADERS)

    async def _send(self, data: bytes) -> None:
        if not self._response.prepared:
            await self._response.prepare(self._request)
            data = self._encoder.delta({"role": "assistant", "content": ""}) + data
        await self._response.write(data)

    async def relay(self, texts: asyncio.Queue[ModelText | None], keepalive: float) -> None:
        while True:
            try:
                async with asyncio.timeout(keepalive):
                    piece = await texts.get()
            except TimeoutError:
                await self._send(b": keep-alive\n\n")
                continue
            if piece is None:
                return
            await self._send(self._encoder.delta({piece.field: piece.text}))

    async def end(self, work: asyncio.Task[Answer], *, include_usage: bool) -> web.StreamResponse:
        try:
            ending = self._encoder.ending(work.result(), include_usage=include_usage)
        except ChatError as error:
            if not self._response.prepared:
                raise
            ending = _event(error.body())
        await self._send(ending)
        await self._response.write_eof()
        return self._response
