"""Case-sensitive globs over names: `*`, `?`, `[abc]` and `[!abc]`."""

import re
import string
from collections.abc import Iterable
from fnmatch import fnmatchcase

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def is_literal(glob: str) -> bool:
    return not any(mark in glob for mark in "*?[")


def split_call(glob: str) -> tuple[str, str]:
    """The two halves of `server[.tool]`. A server's name has no dot; a tool's may."""
    server, dot, tool = glob.partition(".")
    return server, tool if dot else "*"


def matches_call(glob: str, server: str, tool: str) -> bool:
    servers, tools = split_call(glob)
    return fnmatchcase(server, servers) and fnmatchcase(tool, tools)


def _share_a_character(first: str, second: str) -> bool:
    candidates = first + second + string.printable
    return any(fnmatchcase(each, first) and fnmatchcase(each, second) for each in candidates)


def overlap(first: str, second: str) -> bool:
    """Whether some name matches both globs."""
    if is_literal(first):
        return fnmatchcase(first, second)
    if is_literal(second):
        return fnmatchcase(second, first)
    left, right = [*_TOKEN.findall(first), ""], [*_TOKEN.findall(second), ""]
    seen = {(0, 0)}
    waiting = [(0, 0)]
    while waiting:
        i, j = waiting.pop()
        a, b = left[i], right[j]
        if not a and not b:
            return True
        if "*" in (a, b):
            # A star either ends here or swallows the other side's next token.
            steps = {(i + bool(a), j), (i, j + bool(b))}
        else:
            steps = {(i + 1, j + 1)} if a and b and _share_a_character(a, b) else set()
        waiting += steps - seen
        seen |= steps
    return False
