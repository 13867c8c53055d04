"""A server's names and text, which are untrusted: how to spell them in Python and show them."""

import builtins
import difflib
import heapq
import keyword
import re
import unicodedata
from collections.abc import Iterable

MAX_NAME = 256

# Toolcell's globals. No tool may shadow one, since some see other tools' arguments.
_OURS = """
    mcp actions skills toolcell inputs asyncio json call_tool call_raw paginate ToolError ToolDenied
"""
# Builtins of the guest that the host may lack, depending on its version and how it started.
_GUEST_BUILTINS = "_ copyright credits exit help license quit PythonFinalizationError"
_RESERVED = frozenset([*dir(builtins), *_OURS.split(), *_GUEST_BUILTINS.split()])
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


def plain(text: str, width: int) -> str:
    """One printable line of at most `width` characters."""
    head = text[: width * 4]
    line = " ".join(head.split())
    if not line.isprintable():
        line = " ".join("".join(c if c.isprintable() else " " for c in line).split())
    if len(line) > width or len(head) < len(text):
        return line[: width - 1].rstrip() + "…"
    return line


def quoted(text: str, width: int = 60) -> str:
    """A Python string literal, with whatever is unprintable escaped."""
    return repr(text if len(text) <= width else text[: width - 1] + "…")


def python_name(wire: str) -> str:
    """`wire` as an identifier. Different wire names may give the same one."""
    name = wire
    if not (name.isascii() and name.isidentifier()):
        # Python itself normalises identifiers this way, so look-alikes are the same name.
        name = unicodedata.normalize("NFKC", name)
        name = "".join(c if f"_{c}".isidentifier() and c.isprintable() else "_" for c in name)
        if not name.isidentifier():
            name = f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


class PythonNames:
    """Python names for one set of wire names, which are the names that a server uses.

    Of names that collide, one that is already valid Python keeps its spelling. The others get
    none, and are reached by their wire names.
    """

    def __init__(self, wires: Iterable[str]) -> None:
        groups: dict[str, list[str]] = {}
        for wire in wires:
            if len(wire) <= MAX_NAME:
                groups.setdefault(python_name(wire), []).append(wire)
        self.wire: dict[str, str] = {}
        self.ambiguous: dict[str, list[str]] = {}
        for name, group in groups.items():
            if name.startswith("__"):  # reserved by Python, or mangled inside a class
                continue
            if len(group) == 1 or name in group:
                self.wire[name] = group[0] if len(group) == 1 else name
            else:
                self.ambiguous[name] = group
        self.python = {wire: name for name, wire in self.wire.items()}


def may_be_bare(name: str) -> bool:
    """Whether a tool may take this global name in a script."""
    return name not in _RESERVED and not name.startswith("_tc_")


def words(name: str) -> list[str]:
    """The lower-case words of a name in any case style."""
    return [word.lower() for word in _WORD.findall(name)]


def fold(name: str) -> str:
    """A name without case or separators, so that `nextCursor` equals `next_cursor`."""
    return "".join(words(name[:80]))


def closest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` most likely meant, if any is near."""
    wanted, parts = fold(name), set(words(name[:80]))
    pairs = {wanted[i : i + 2] for i in range(min(len(wanted), 40) - 1)}

    def overlap(candidate: str) -> float:
        text = candidate[:80].lower()
        return sum(pair in text for pair in pairs) - abs(len(text) - len(name)) / 20

    def likeness(candidate: str) -> float:
        ratio = difflib.SequenceMatcher(None, wanted, fold(candidate)).ratio()
        others = set(words(candidate[:80]))
        if parts and others and (parts <= others or others <= parts):
            return max(ratio, 0.9 if parts == others else 0.6 + ratio / 4)
        return ratio

    # difflib is quadratic, so it only ranks a short list.
    best = max(heapq.nlargest(16, candidates, key=overlap), key=likeness, default=None)
    return best if best is not None and likeness(best) >= 0.6 else None
