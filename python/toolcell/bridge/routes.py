"""The bridge's HTTP routes, which answer with OpenAI's completion objects and stream events."""

import os
import time
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from toolcell.bridge.chat import calls_of, parse_chat
from toolcell.bridge.loop import Bridge, steps_of
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.steps import Answer, ChatError, ModelText
from toolcell.service import Toolcell
from toolcell.web import EventStream, Problem, grant_of, json_response, read_json, selection


def mount(app: web.Application, cell: Toolcell, options: BridgeOptions) -> None:
    """Add `/v1/chat/completions` and `/v1/models` to `app`."""
    bridge = Bridge(cell, options)

    async def models(request: web.Request) -> web.Response:
        found = await bridge.models(grant=grant_of(request, "execute"))
        return json_response({"object": "list", "data": found})

    async def close(_: web.Application) -> None:
        await bridge.close()

    app.router.add_get("/v1/models", _catching(models))
    app.router.add_post("/v1/chat/completions", _catching(partial(_complete, bridge)))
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


def _catching(handler: Handler) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except ChatError as error:
            response = json_response(error.body(), status=error.status)
            if not error.retry:
                response.headers["x-should-retry"] = "false"
            elif error.retry_after is not None or error.status in (429, 503):
                response.headers[hdrs.RETRY_AFTER] = str(error.retry_after or 1)
            return response

    return handle


async def _complete(bridge: Bridge, request: web.Request) -> web.StreamResponse:
    grant = grant_of(request, "execute")
    policy, session, mode = selection(request)
    body = await read_json(request, dict[str, Any], max_bytes=bridge.options.max_request)
    # OpenAI's clients count their own retries in this header.
    retried = request.headers.get("x-stainless-retry-count", "0") != "0"
    chat = parse_chat(body)
    encoder = ResponseEncoder(body["model"])
    answer = partial(
        bridge.answer, chat, grant=grant, policy=policy, session=session, mode=mode, retried=retried
    )
    if not chat.stream:
        return json_response(encoder.completion(await answer(lambda _step: None)))
    first = encoder.delta({"role": "assistant", "content": ""})
    with EventStream(request, bridge.options.keepalive, first) as stream:
        try:
            async with aclosing(steps_of(answer)) as steps:
                async for step in steps:
                    if isinstance(step, ModelText):
                        await stream.write(encoder.delta({step.field: step.text}))
        except ChatError as error:
            if stream.response is None:
                raise
            return await stream.write(_event(error.body()))
        assert isinstance(step, Answer)
        return await stream.write(encoder.ending(step, include_usage=chat.include_usage))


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
