"""Case-sensitive globs over names: `*`, `?`, `[abc]` and `[!abc]`."""

import re
import string
from collections.abc import Iterable
from fnmatch import fnmatchcase

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)
_FILLER = "…"


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def is_visible(glob: str) -> bool:
    """Whether a glob has no invisible character, and no space at either end."""
    return glob.isprintable() and glob == glob.strip()


def is_literal(glob: str) -> bool:
    return not any(mark in glob for mark in "*?[")


def split_call(glob: str) -> tuple[str, str]:
    """The two halves of `server[.tool]`. A server's name has no dot; a tool's may."""
    server, dot, tool = glob.partition(".")
    return server, tool if dot else "*"


def matches_call(glob: str, server: str, tool: str) -> bool:
    servers, tools = split_call(glob)
    return fnmatchcase(server, servers) and fnmatchcase(tool, tools)


def _shared_character(first: str, second: str) -> str | None:
    candidates = _FILLER + first + second + string.printable
    return next((c for c in candidates if fnmatchcase(c, first) and fnmatchcase(c, second)), None)


def common_match(first: str, second: str) -> str | None:
    """A name that matches both globs, and as few other globs as possible; None if there is none."""
    for name, glob in ((first, second), (second, first)):
        if is_literal(name):
            return name if fnmatchcase(name, glob) else None
    left, right = [*_TOKEN.findall(first), ""], [*_TOKEN.findall(second), ""]
    names = {(0, 0): ""}
    waiting = [(0, 0)]
    while waiting:
        i, j = here = waiting.pop()
        a, b = left[i], right[j]
        if not a and not b:
            return names[here]
        steps: dict[tuple[int, int], str | None] = {}
        if a == b == "*":
            steps = {(i + 1, j): _FILLER, (i, j + 1): _FILLER}
        elif a == "*":
            steps = {(i + 1, j): "", (i, j + 1): _shared_character(a, b)}
        elif b == "*":
            steps = {(i, j + 1): "", (i + 1, j): _shared_character(a, b)}
        elif a and b:
            steps = {(i + 1, j + 1): _shared_character(a, b)}
        for step, more in steps.items():
            if more is not None and step not in names:
                names[step] = names[here] + more
                waiting.append(step)
    return None


def overlap(first: str, second: str) -> bool:
    """Whether some name matches both globs."""
    return common_match(first, second) is not None
