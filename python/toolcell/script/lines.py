"""Tells where each line starts: in a string, within a statement, or at a new one.

Fences and margins come off before parsing, when the text is not yet Python. The host's `tokenize`
is no help, since before 3.12 it cannot follow quotes nested in an f-string.
"""

import re
from collections.abc import Iterator
from typing import Literal

Place = Literal["statement", "continuation", "string"]

_CODE = re.compile(
    r"""\#[^\n]*|\\?\n|[()\[\]{}:]|(?P<fields>\b(?i:r?[ft]|[ft]r))?(?P<quote>'''|\"\"\"|['"])"""
)
_TEXT = re.compile(r"""\\[^{}]|\n|['"{}]""")
_FIELD, _FORMAT = "field", "format"


def line_starts(text: str, at: int = 0) -> Iterator[tuple[int, Place]]:
    """The offset and place of each line from `at`, in one pass over any text."""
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
