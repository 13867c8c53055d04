"""Removes the code fence or the indent around a script, and keeps its line numbers."""

import re
from collections.abc import Iterator
from typing import Literal

from toolcell.script.syntax import parse

_FENCE = re.compile(r"^[ \t]*+(?P<mark>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[^`\n]*+)$", re.MULTILINE)
_INLINE = re.compile(r"(\s*+)```(?:(?:python3?|py)[ \t]++)?([^\n]+)```\s*+")
_FIRST_MARGIN = re.compile(r"(?:[ \t\f]*+(?:#[^\n]*+)?\n)*+([ \t]*+)")
_NO_CODE = re.compile(r"[ \t\f]*+(?:[#\n]|\Z)")


def unfence(text: str) -> str:
    if inline := _INLINE.fullmatch(text):
        return inline[1] + inline[2]
    opening = _next_fence(text, 0)
    if not opening:
        return text
    before = text[: opening.start()]
    start = min(opening.end() + 1, len(text))
    closing = _next_fence(text, start)
    if closing:
        body, after = text[start : closing.start()], text[closing.end() :]
        if closing["tag"] or closing["mark"][0] != opening["mark"][0] or _FENCE.search(after):
            return text
    else:
        body, after = text[start:], ""
        if not body.strip() and not opening["tag"]:
            return before
        if body.rstrip().endswith(opening["mark"]):
            body = body.rstrip().rstrip(opening["mark"][0])
    if _is_code(before) or _is_code(after):
        return text
    # `~~~x` is an expression, so amid other text it takes more than that to be a fence.
    doubtful = opening["mark"][0] == "~" and before.strip() and not closing
    if doubtful and not parse(text).root_node.has_error:
        return text
    return "\n" * text.count("\n", 0, start) + body


def _next_fence(text: str, at: int) -> re.Match[str] | None:
    for start, place in _line_starts(text, at):
        if place != "string" and (fence := _FENCE.match(text, start)):
            return fence
    return None


def _is_code(text: str) -> bool:
    """Whether text beside a fence would do something, so that dropping it would lose work."""
    if "(" not in text and "=" not in text and "import " not in text:
        return False
    root = parse(text).root_node
    return not root.has_error and any(not child.is_extra for child in root.children)


def dedent(text: str) -> str:
    first = _FIRST_MARGIN.match(text)
    margin = first[1] if first else ""
    if not margin:
        return text
    pieces = []
    end = 0
    for start, place in _line_starts(text):
        if place == "string":
            continue
        if text.startswith(margin, start):
            pieces.append(text[end:start])
            end = start + len(margin)
        elif place == "statement" and not _NO_CODE.match(text, start):
            # Moving only the other lines could put this one inside a block.
            return text
    return "".join(pieces) + text[end:]


Place = Literal["statement", "continuation", "string"]

_CODE = re.compile(
    r"""\#[^\n]*|\\?\n|[()\[\]{}:]|(?P<fields>\b(?i:r?[ft]|[ft]r))?(?P<quote>'''|\"\"\"|['"])"""
)
_TEXT = re.compile(r"""\\[^{}]|\n|['"{}]""")
_FIELD, _FORMAT = "field", "format"


def _line_starts(text: str, at: int = 0) -> Iterator[tuple[int, Place]]:
    """The offset and place of each line from `at`, in one pass over any text.

    The text is not yet Python, and before 3.12 `tokenize` cannot follow quotes in an f-string.
    """
    yield at, "statement"
    # Open brackets, f-string fields and their formats, and quotes (after an "f" if with fields).
    opened: list[str] = []
    strings = 0
    while True:
        top = opened[-1] if opened else " "
        quoted = top[-1] in "'\""
        in_text = quoted or top == _FORMAT
        found = (_TEXT if in_text else _CODE).search(text, at)
        if not found:
            return
        token, at = found[0], found.end()
        quote = top.lstrip("f")
        if token[-1] == "\n":
            if quoted and token == "\n" and len(quote) == 1:
                opened.pop()
                strings -= 1
            joined = opened or token != "\n"
            yield at, "string" if strings else "continuation" if joined else "statement"
        elif quoted:
            if text.startswith(quote, found.start()):
                at = found.start() + len(quote)
                opened.pop()
                strings -= 1
            elif token == "{" and top[0] == "f":
                if text.startswith("{", at):
                    at += 1
                else:
                    opened.append(_FIELD)
        elif in_text:
            if token == "{":
                opened.append(_FIELD)
            elif token == "}":
                opened.pop()
        elif found["quote"]:
            opened.append(("f" if found["fields"] else "") + found["quote"])
            strings += 1
        elif token in "([{":
            opened.append(token)
        elif token in ")]}" and opened:
            opened.pop()
        elif token == ":" and top == _FIELD:
            opened[-1] = _FORMAT
