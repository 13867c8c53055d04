"""Tokens in a conversation's requests.

What counts is the text that a chat template would show: definitions, contents, and each call's name
and arguments. The body's own JSON would count every quote in a tool result twice, against direct
calls. A template's few marks for each message are left out on both sides.
"""

import json
from collections.abc import Callable

from msgspec import Struct

from bench.context.conversations import Body, Conversation

Count = Callable[[str], int]


class Size(Struct, frozen=True, kw_only=True):
    """`peak` is the largest request, and `read` the sum of all, with no credit for caching."""

    turns: int
    definitions: int
    peak: int
    read: int
    written: int


def _definitions(body: Body, count: Count) -> int:
    return sum(count(json.dumps(tool, ensure_ascii=False)) for tool in body["tools"])


def _message(message: Body, count: Count) -> int:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = sum(count(function["name"]) + count(function["arguments"]) for function in functions)
    return count(message.get("content") or "") + calls


def measure(conversation: Conversation, count: Count) -> Size:
    requests = conversation.requests
    sizes = [
        _definitions(body, count) + sum(_message(message, count) for message in body["messages"])
        for body in requests
    ]
    own = [message for message in requests[-1]["messages"] if message["role"] == "assistant"]
    return Size(
        turns=len(requests),
        definitions=_definitions(requests[0], count),
        peak=max(sizes),
        read=sum(sizes),
        written=sum(_message(message, count) for message in own) + count(conversation.answer),
    )
