"""Answers as OpenAI's completion objects and stream events."""

import os
import time
from typing import Any

import msgspec

from toolcell.bridge.messages import calls_of
from toolcell.bridge.steps import Answer

KEEPALIVE = b": keep-alive\n\n"


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class Envelope:
    """The fields that every part of one reply shares."""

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
        """What is left of a stream once its text has been sent."""
        calls = enumerate(calls_of(answer.message))
        events = [self.delta({"tool_calls": [{"index": i, **call}]}) for i, call in calls]
        events.append(self.delta({}, answer.finish_reason, toolcell=answer.accounting))
        if include_usage:
            events.append(self._chunk([], {"usage": answer.accounting.usage()}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], extra: dict[str, object]) -> bytes:
        return event(self._shared | {"object": "chat.completion.chunk", "choices": choices} | extra)
