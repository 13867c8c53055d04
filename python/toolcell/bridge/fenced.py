"""Scripts as fenced code, for a model that is served with no tool parser."""

import re
from collections.abc import Container

import msgspec
from msgspec import Struct

from toolcell.bridge.chat import EXECUTE, Message, calls_of, text_of

_MARK = re.compile(r"``` ?py", re.IGNORECASE)
_MARK_SO_FAR = re.compile(r"(?:``` ?p?)?\Z", re.IGNORECASE)
_OPENING = re.compile(r"(?<!`)(`{3,8}) ?(?:python3?|py)[ \t]*\r?\n", re.IGNORECASE)
_THOUGHT = re.compile(r"<(/?)think(?:ing)?>")
_AFTER_THOUGHT = re.compile(r"</think(?:ing)?>")
_NEXT = re.compile(f"{_OPENING.pattern}|<think(?:ing)?>", re.IGNORECASE)
_LONG_QUOTE = re.compile("\"\"\"|'''")

_MAX_BARE = 4000
_OPENS_LIKE_A_CALL = re.compile(r'[\s`]*(?:[\w.]+\(|\w+ = |await |<tool_call>|\[?\s*\{\s*"name")')
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_BRACKETS = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")
_CALL_LINE = re.compile(r"(?:\w+ = )?(?:await )?\w[\w.]*§[\w.§]*(?<!\.)")
_JSON_CALL = re.compile(
    r'(?:<tool_call>)?[\s\[]*\{\s*"name":\s*"(?:\w+\.)*([\w-]+)",\s*"(?:arguments|parameters)"'
)


class CodeBlock(Struct, frozen=True):
    """The first Python block of a reply. What follows it is the model's guess at the output."""

    before: str
    code: str
    closed: bool


def find_block(text: str) -> CodeBlock | None:
    """Code inside `<think>` tags is a draft, and never the script."""
    # Some chat templates put the opening tag in the prompt, so the reply has only the closing one.
    tag = _THOUGHT.search(text)
    at = tag.end() if tag and tag[1] else 0
    while found := _NEXT.search(text, at):
        if not found[1]:
            if not (end := _AFTER_THOUGHT.search(text, found.end())):
                return None
            at = end.end()
            continue
        before = text[at : found.start()]
        in_prose = bool(before.rpartition("\n")[2].strip())
        at = found.end()
        # A fence at the end of a sentence that is never closed is prose, not a block.
        if in_prose and ((after := text.find("```", at)) < 0 or _OPENING.match(text, after)):
            continue
        lines, closed = _body(text[at:], found[1])
        return CodeBlock(text[: found.start()], _dedent(lines), closed)
    return None


def _body(text: str, fence: str) -> tuple[list[str], bool]:
    """The lines before the closing fence, and whether there is one. It may end a line of code."""
    lines = text.rstrip().split("\n")
    quote = None
    for number, line in enumerate(lines):
        for mark in _LONG_QUOTE.findall(line):
            quote = None if mark == quote else quote or mark
        if not line.rstrip().endswith(fence):
            continue
        code = line.rstrip().rstrip("`")
        # A fence inside a string or comment must not end the block, or half a script would run.
        is_text = quote or "#" in code
        if line.rstrip() == fence or not is_text or number == len(lines) - 1:
            return lines[:number] + ([code] if code.strip() else []), True
    return lines, False


def _dedent(lines: list[str]) -> str:
    margins = (len(line) - len(line.lstrip(" \t")) for line in lines if line.strip())
    margin = min(margins, default=0)
    return "".join(f"{line[margin:]}\n" for line in lines)


def bare_call(text: str, tools: Container[str]) -> str | None:
    """The code of a reply that is only calls, with no Python fence, if it names one of `tools`."""
    if len(text) > _MAX_BARE or not _OPENS_LIKE_A_CALL.match(text):
        return None
    code = text.strip().strip("`").strip()
    if as_json := _JSON_CALL.match(code):
        return code if as_json[1] in tools else None
    outline = without_strings = _STRING.sub("", code)
    for _ in range(20):
        outline = _BRACKETS.sub("§", outline)
    if all(_CALL_LINE.fullmatch(line.rstrip()) for line in outline.splitlines() if line.strip()):
        return code if any(name in tools for name in re.findall(r"\w+", without_strings)) else None
    return None


class FenceFilter:
    """Passes streamed text on. Holds back a possible bare call, and all from a Python fence."""

    def __init__(self) -> None:
        self.passed = 0
        self._held = ""
        self._holds_all = False

    def feed(self, text: str) -> str:
        if self._holds_all:
            return ""
        text = self._held + text
        if not self.passed:
            self._holds_all = _OPENS_LIKE_A_CALL.match(text) is not None
            if self._holds_all or (len(text) < 300 and len(text.split()) < 3):
                self._held = text
                return ""
        mark = _MARK.search(text)
        self._holds_all = mark is not None
        mark = mark or _MARK_SO_FAR.search(text)
        assert mark
        end = len(text[: mark.start()].rstrip("`"))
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
