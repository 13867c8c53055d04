"""Scripts as fenced code, for a model that is served with no tool parser."""

import re

import msgspec
from msgspec import Struct

from toolcell.bridge.messages import EXECUTE, Message, calls_of, text_of

_MARK = "```py"
_OPENING = re.compile(r"^(`{3,8})(?:python3?|py)[ \t]*\r?\n", re.MULTILINE)


class Block(Struct, frozen=True):
    """The first Python block of a reply. What follows it is the model's guess at the output."""

    before: str
    code: str
    closed: bool


def find_block(text: str) -> Block | None:
    opening = _OPENING.search(text)
    if opening is None:
        return None
    closing = re.compile(rf"^{opening[1]}[ \t]*\r?$", re.MULTILINE).search(text, opening.end())
    code = text[opening.end() : closing.start() if closing else None]
    return Block(text[: opening.start()], code, closing is not None)


class Gate:
    """Lets streamed text through until it may be the start of a script."""

    def __init__(self) -> None:
        self.passed = 0
        self._held = ""
        self._shut = False

    def feed(self, text: str) -> str:
        if self._shut:
            return ""
        text = self._held + text
        end = text.find(_MARK)
        self._shut = end >= 0
        if not self._shut:
            sizes = (size for size in range(len(_MARK), 0, -1) if text.endswith(_MARK[:size]))
            end = len(text) - next(sizes, 0)
        end = len(text[:end].rstrip("`"))
        self._held = text[end:]
        self.passed += end
        return text[:end]


def _as_block(call: Message) -> str:
    function = call["function"]
    code = f"{function['name']}(**{function.get('arguments') or '{}'})"
    if function["name"] == EXECUTE:
        try:
            code = msgspec.json.decode(function.get("arguments", ""), type=dict[str, str])["code"]
        except (msgspec.MsgspecError, KeyError):
            code = ""
    fence = "````" if "```" in code else "```"
    return f"{fence}python\n{code.rstrip()}\n{fence}"


def without_tool_roles(messages: list[Message]) -> list[Message]:
    """The same conversation, with scripts as fenced code and their output as user messages."""
    plain: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            plain.append({"role": "user", "content": f"Script output:\n{text_of(message)}"})
        elif calls := calls_of(message):
            parts = filter(None, [text_of(message).rstrip(), *map(_as_block, calls)])
            plain.append({"role": "assistant", "content": "\n\n".join(parts)})
        else:
            plain.append(message)
    return plain
