"""Takes off what a model or an editor put around a script, and keeps its line numbers."""

import re

from toolcell.script.lines import line_starts
from toolcell.script.syntax import parse

_FENCE = re.compile(r"^[ \t]*+(?P<mark>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[^`\n]*+)$", re.MULTILINE)
_INLINE = re.compile(r"(\s*+)```(?:(?:python3?|py)[ \t]++)?([^\n]+)```\s*+")
_FIRST_MARGIN = re.compile(r"(?:[ \t\f]*+(?:#[^\n]*+)?\n)*+([ \t]*+)")
_NO_CODE = re.compile(r"[ \t\f]*+(?:[#\n]|\Z)")


def clean(text: str) -> str:
    """The script within `text`. Where that is in doubt, the engine gets to report the error."""
    if not text.isascii():
        # No engine can be sent a lone surrogate. In a string, its escape means the same.
        text = text.removeprefix("\ufeff").encode(errors="backslashreplace").decode()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "```" in text or "~~~" in text:
        text = _unfence(text)
    return _dedent(text) if text[:1] in " \t\f\n#" else text


def _unfence(text: str) -> str:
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
    for start, place in line_starts(text, at):
        if place != "string" and (fence := _FENCE.match(text, start)):
            return fence
    return None


def _is_code(text: str) -> bool:
    """Whether text beside a fence would do something, so that dropping it would lose work."""
    if "(" not in text and "=" not in text and "import " not in text:
        return False
    root = parse(text).root_node
    return not root.has_error and any(not child.is_extra for child in root.children)


def _dedent(text: str) -> str:
    first = _FIRST_MARGIN.match(text)
    margin = first[1] if first else ""
    if not margin:
        return text
    pieces = []
    end = 0
    for start, place in line_starts(text):
        if place == "string":
            continue
        if text.startswith(margin, start):
            pieces.append(text[end:start])
            end = start + len(margin)
        elif place == "statement" and not _NO_CODE.match(text, start):
            # Moving only the other lines could put this one inside a block.
            return text
    return "".join(pieces) + text[end:]
