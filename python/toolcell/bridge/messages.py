"""Chat messages, and the ids that tie a caller's tool call to a paused run."""

import os
import re
from typing import Any

import msgspec

Message = dict[str, Any]

EXECUTE = "execute_python"

_BOUND = re.compile(r"tc_([0-9a-f]{32})_(.+)", re.DOTALL)


def bound_id(run: str, call_id: str) -> str:
    """A tool call id that names its run, so that any replica can resume it."""
    return f"tc_{run.removeprefix('ex_')}_{call_id}"


def parse_bound_id(tool_call_id: str) -> tuple[str, str] | None:
    """The run and call that `bound_id` was given; None for any other id."""
    match = _BOUND.fullmatch(tool_call_id)
    return (f"ex_{match[1]}", match[2]) if match else None


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def calls_of(message: Message) -> list[Message]:
    return message.get("tool_calls") or []


def bound_calls(message: Message) -> list[Message]:
    """The tool calls in a message that a script made."""
    return [call for call in calls_of(message) if parse_bound_id(call["id"])]


def is_bound_result(message: Message) -> bool:
    """Whether this is a tool's result for a script, which no model may see."""
    return parse_bound_id(message.get("tool_call_id") or "") is not None


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def attachments_of(message: Message) -> list[Message]:
    """The parts of a message that are not text."""
    content = message.get("content")
    return [part for part in content if part["type"] != "text"] if type(content) is list else []


def tool_call(id: str, name: str, arguments: str | dict[str, Any]) -> Message:
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def script_message(id: str, code: str) -> Message:
    """An assistant message that runs one script."""
    call = tool_call(id, EXECUTE, {"code": code})
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def tool_message(id: str, text: str) -> Message:
    return {"role": "tool", "tool_call_id": id, "content": text}
