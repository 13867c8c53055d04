"""One reply of the model, put together from a JSON body or from streamed chunks."""

import msgspec
from msgspec import Struct

from toolcell.bridge.steps import ModelText

_TEXT_FIELDS = ("reasoning", "reasoning_content", "refusal", "content")


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, object] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Delta | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Tokens(Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class Chunk(Struct):
    """A whole reply, or one event of a streamed one."""

    choices: list[_Choice] | None = None
    usage: Tokens | None = None
    error: object = None


class ModelCall(Struct):
    id: str = ""
    name: str = ""
    arguments: str = ""


class Completion:
    """A reply so far. It is whole once it has a `finish_reason`."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.tokens: Tokens | None = None
        self._stop_string = False
        self._text: dict[str, list[str]] = {}
        self._calls: list[tuple[ModelCall, list[str]]] = []
        self._by_index: dict[int | None, tuple[ModelCall, list[str]]] = {}

    def add(self, chunk: Chunk) -> list[ModelText]:
        """Take in a chunk, and give the text that it brought."""
        self.tokens = chunk.usage or self.tokens
        if not chunk.choices:
            return []
        choice = chunk.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        self._stop_string |= isinstance(choice.stop_reason, str)
        delta = choice.delta or choice.message or _Delta()
        for call in delta.tool_calls or ():
            self._add_call(call, whole=choice.delta is None)
        pieces = [ModelText(text, name) for name in _TEXT_FIELDS if (text := getattr(delta, name))]
        for piece in pieces:
            self._text.setdefault(piece.field, []).append(piece.text)
        return pieces

    def _add_call(self, delta: _Call, *, whole: bool) -> None:
        function = delta.function or _Function()
        entry = self._by_index.get(delta.index)
        # Some servers give every call the same index, or none: a new id and name start a new one.
        if whole or entry is None or (function.name and delta.id and delta.id != entry[0].id):
            entry = self._by_index[delta.index] = (ModelCall(delta.id or ""), [])
            self._calls.append(entry)
        call, arguments = entry
        call.name = call.name or function.name or ""
        if isinstance(function.arguments, dict):
            arguments.append(msgspec.json.encode(function.arguments).decode())
        elif function.arguments:
            arguments.append(function.arguments)

    @property
    def text(self) -> dict[str, str]:
        """By field: `content`, and any reasoning or refusal."""
        return {"content": ""} | {name: "".join(parts) for name, parts in self._text.items()}

    @property
    def calls(self) -> list[ModelCall]:
        return [ModelCall(call.id, call.name, "".join(parts)) for call, parts in self._calls]

    def reached(self, limits: tuple[int, ...]) -> bool:
        """Whether it used all its tokens. Given two limits, servers differ in which they obey."""
        if not (self.tokens and limits):
            return False
        written = self.tokens.completion_tokens
        return written in limits or written > max(limits)

    @property
    def cut_off(self) -> bool:
        """A tool parser can turn half a script into valid JSON, so only this tells."""
        return self.finish_reason not in ("stop", "tool_calls") or self._stop_string
