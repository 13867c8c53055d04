"""A scripted stand-in for a model server, on a real loopback port, with vLLM's wire shapes.

    async with ModelDouble() as model:
        model.plan(Reply(calls=[script("print(1 + 1)")]), Reply("It is 2."))
        ...  # point a client at model.url
        model.requests  # the bodies that it got

A plan's entry is a Reply, a Raw, or a function from the request's body to either. `fallback` is
one more entry, for when the plan has run out. Its token counts are made up, from text lengths.
"""

import asyncio
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

NAME = "double"


def call(name: str, **arguments: Any) -> tuple[str, str]:
    return name, json.dumps(arguments)


def script(code: str) -> tuple[str, str]:
    return call("execute_python", code=code)


@dataclass
class Reply:
    text: str = ""
    calls: Sequence[tuple[str, str]] = ()
    reasoning: str = ""
    finish: str | None = None
    stop_reason: str | None = None
    tokens: tuple[int, int] | None = None
    counted: bool = True
    hold: asyncio.Event | None = None
    """Slow: wait for this before finishing. A stream has sent its text by then."""
    drop: bool = False
    """Cut off: close the connection where the reply would finish."""
    error: dict | None = None
    """Send this error event where a stream would finish."""


@dataclass
class Raw:
    """Any status and body, for errors and malformed replies."""

    status: int
    body: bytes | dict
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)


def failure(status: int, message: str, kind: str = "InternalServerError", param=None, **headers):
    error = {"message": message, "type": kind, "param": param, "code": status}
    return Raw(status, {"error": error}, headers=headers)


Entry = Reply | Raw | Callable[[dict], Reply | Raw]


def _objection(body: dict) -> str | None:
    """What a strict server would hold against this request."""
    if body.get("tools") == []:
        return "tools is empty"
    if "tool_choice" in body and "tools" not in body:
        return "tool_choice without tools"
    if "stream_options" in body and not body.get("stream"):
        return "stream_options without stream"
    owed: list[str] = []
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in owed:
                return "a tool message answers no call"
            owed.remove(message["tool_call_id"])
            continue
        if owed:
            break
        for made in message.get("tool_calls") or ():
            owed.append(made["id"])
            try:
                json.loads(made["function"]["arguments"])
            except ValueError:
                return "the arguments of an earlier call are not JSON"
    return "a tool call has no tool message" if owed else None


def _pieces(text: str) -> list[str]:
    return [text[start : start + 5] for start in range(0, len(text), 5)]


class ModelDouble:
    def __init__(self, *, key: str | None = None, fallback: Entry | None = None) -> None:
        self.key = key
        self.fallback = fallback
        self.port = 0
        self._runner: web.AppRunner | None = None
        self.reset()

    def reset(self) -> None:
        self.entries: list[Entry] = []
        self.requests: list[dict] = []
        self.headers: list[dict[str, str]] = []
        self.holding = asyncio.Event()
        self.hung_up = asyncio.Event()

    def plan(self, *entries: Entry) -> None:
        self.entries += entries

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    async def start(self) -> None:
        """Listen, on the same port as before a `stop`."""
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self) -> None:
        """Down: refuse connections."""
        if self._runner:
            await self._runner.cleanup()
            self._runner = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.stop()

    def _authorise(self, request: web.Request) -> None:
        sent = request.headers.get("Authorization")
        if self.key and sent != f"Bearer {self.key}":
            raise web.HTTPUnauthorized(text=json.dumps({"error": f"Not a key of ours: {sent}"}))

    async def _models(self, request: web.Request) -> web.Response:
        self._authorise(request)
        model = {"id": NAME, "object": "model", "created": 1, "owned_by": "vllm", "root": "/models"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        self._authorise(request)
        body = await request.json()
        self.requests.append(body)
        self.headers.append(dict(request.headers))
        entry = self._next(body)
        if isinstance(entry, Raw):
            data = entry.body if isinstance(entry.body, bytes) else json.dumps(entry.body).encode()
            headers = {"Content-Type": entry.content_type, **entry.headers}
            return web.Response(status=entry.status, body=data, headers=headers)
        try:
            return await self._answer(request, body, entry)
        except asyncio.CancelledError:
            self.hung_up.set()
            raise

    def _next(self, body: dict) -> Reply | Raw:
        if body["model"] != NAME:
            return failure(404, f"No model is called {body['model']}.", "NotFoundError", "model")
        if objection := _objection(body):
            return failure(400, objection, "BadRequestError")
        entry = self.entries.pop(0) if self.entries else self.fallback
        if entry is None:
            return failure(418, "The double has no reply left.")
        return entry(body) if callable(entry) else entry

    async def _answer(self, request: web.Request, body: dict, reply: Reply) -> web.StreamResponse:
        calls = [
            {
                "id": f"chatcmpl-tool-{os.urandom(8).hex()}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for name, arguments in reply.calls
        ]
        named = isinstance(body.get("tool_choice"), dict)
        ending = {
            "finish_reason": reply.finish or ("tool_calls" if calls and not named else "stop"),
            "stop_reason": reply.stop_reason,
        }
        read, wrote = reply.tokens or (len(json.dumps(body)) // 4, len(f"{reply.text}{calls}") // 4)
        usage = {"prompt_tokens": read, "total_tokens": read + wrote, "completion_tokens": wrote}
        usage["prompt_tokens_details"] = {"cached_tokens": read // 2}
        head = {"id": f"chatcmpl-{os.urandom(8).hex()}", "created": 1, "model": NAME}
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if body.get("stream") else "application/json"
        await response.prepare(request)

        async def send(data: dict) -> None:
            await response.write(f"data: {json.dumps(data)}\n\n".encode())

        async def send_delta(delta: dict, **more: Any) -> None:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **more}
            await send({**head, "object": "chat.completion.chunk", "choices": [choice]})

        if body.get("stream"):
            await send_delta({"role": "assistant", "content": ""})
            for name, text in (("reasoning", reply.reasoning), ("content", reply.text)):
                for piece in _pieces(text):
                    await send_delta({name: piece})
            for index, made in enumerate(calls):
                first = {**made, "index": index, "function": {"name": made["function"]["name"]}}
                await send_delta({"content": None, "tool_calls": [first]})
                for piece in _pieces(made["function"]["arguments"]):
                    more = {"index": index, "function": {"arguments": piece}}
                    await send_delta({"content": None, "tool_calls": [more]})
        if reply.hold:
            self.holding.set()
            await reply.hold.wait()
        if reply.drop:
            request.transport.close()
        elif reply.error:
            await send({"error": reply.error})
        elif body.get("stream"):
            await send_delta({}, **ending)
            if reply.counted and body.get("stream_options", {}).get("include_usage"):
                await send(
                    {**head, "object": "chat.completion.chunk", "choices": [], "usage": usage}
                )
            await response.write(b"data: [DONE]\n\n")
        else:
            message = {"role": "assistant", "content": reply.text, "refusal": None}
            message["reasoning"] = reply.reasoning or None
            message |= {"tool_calls": calls} if calls else {}
            whole = {**head, "object": "chat.completion", "usage": usage if reply.counted else None}
            whole["choices"] = [{"index": 0, "message": message, "logprobs": None, **ending}]
            await response.write(json.dumps(whole).encode())
        return response
