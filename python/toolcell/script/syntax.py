"""Parses a script with tree-sitter, which is native code, and indexes the tree."""

import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence, Set

import tree_sitter_python
from tree_sitter import Language, Node, Parser, Point, Tree

MAX_INDENTS = 300
"""The scanner saves its indents in a 1 KiB buffer, and overruns it from about 384 levels."""
MAX_PARSE_SECONDS = 1.0
"""CPU time, so that a busy machine refuses no script that an idle one accepts."""

_PYTHON = Language(tree_sitter_python.language())
_SMALL = 2048
_CHUNK = 256
_INDENT = re.compile(rb"[\n\r\f]([ \t]*)(\\(?=[\r\n]))?")
_NEWLINE = re.compile(rb"(?<!\\)\n")

NOT_PRIMARY = re.compile(rb"[-+~*]|await(?![\w\x80-\xff])")
"""Starts that the parser allows in an operand of `await`, or in a callee, and Python does not."""
BRACKETED = frozenset(
    {
        "argument_list",
        "dictionary",
        "dictionary_comprehension",
        "generator_expression",
        "list",
        "list_comprehension",
        "parenthesized_expression",
        "set",
        "set_comprehension",
        "string",
        "tuple",
    }
)


class TooComplex(Exception):
    """The script is past a bound on the work of reading it. The message names the bound."""


def parse(text: str) -> Tree:
    """The tree of `text`, whose offsets count UTF-8 bytes. Raises TooComplex."""
    # The scanner takes NUL for the end of its input.
    data = text.encode(errors="surrogatepass").replace(b"\0", b"\1")
    if len(data) > MAX_INDENTS:
        _check_indents(data)
    if len(data) <= _SMALL:
        return Parser(_PYTHON).parse(data)
    return _parse_in_steps(data)


def _check_indents(data: bytes) -> None:
    lines = _INDENT.findall(data)
    # A line of only a backslash adds its width to the next, so each can make a new level.
    if len(set(lines)) + sum(1 for _, joined in lines if joined) > MAX_INDENTS:
        raise TooComplex(f"The script has more than {MAX_INDENTS} different indents. Flatten it.")


def _parse_in_steps(data: bytes) -> Tree:
    """The parser holds the GIL, and other threads get a turn only during these callbacks.

    Both are needed: the scanner rereads a run of comments without reporting progress, and error
    recovery can work for long without reading.
    """
    deadline = time.thread_time() + MAX_PARSE_SECONDS

    def late(*_: object) -> bool:
        return time.thread_time() > deadline

    def read(offset: int, _: Point) -> bytes:
        return b"" if late() else data[offset : offset + _CHUNK]

    try:
        tree = Parser(_PYTHON).parse(read, progress_callback=late)
    except ValueError:
        tree = None
    if tree is None or late():
        raise TooComplex(
            f"The script took more than {MAX_PARSE_SECONDS:g} s to parse. "
            "Shorten it, and pass data in `inputs`."
        )
    # `Node.text` goes on reading through the callback.
    deadline = float("inf")
    return tree


class TreeIndex:
    """A tree's named nodes by type, in source order, with the parent and the scope of each.

    A node of a type in `scopes` is the scope of those inside it. One in `skip` is not entered.
    """

    def __init__(self, root: Node, scopes: Set[str], skip: Set[str] = frozenset()) -> None:
        self.nodes: defaultdict[str, list[Node]] = defaultdict(list)
        # By `Node.id`. `Node.parent` would search down from the root each time.
        self.parents: dict[int, Node] = {}
        self.scopes: dict[int, Node] = {root.id: root}
        stack = [root]
        while stack:
            node = stack.pop()
            kind = node.type
            self.nodes[kind].append(node)
            if kind != "identifier" and kind not in skip:
                scope = node if kind in scopes else self.scopes[node.id]
                for child in reversed(node.named_children):
                    self.parents[child.id], self.scopes[child.id] = node, scope
                    stack.append(child)

    def of_type(self, *kinds: str) -> list[Node]:
        found = [node for kind in kinds for node in self.nodes.get(kind, ())]
        return sorted(found, key=lambda node: node.start_byte)


def inside(nodes: Sequence[Node], outer: Node) -> Sequence[Node]:
    """Those of `nodes`, which are in source order, that start inside `outer`."""
    first = bisect_left(nodes, outer.start_byte, key=lambda node: node.start_byte)
    return nodes[first : bisect_left(nodes, outer.end_byte, key=lambda node: node.start_byte)]


def parts(node: Node) -> list[Node]:
    """The named children, less comments and line continuations."""
    return [child for child in node.named_children if not child.is_extra or child.is_error]


def text_of(node: Node, data: bytes) -> str:
    return data[node.start_byte : node.end_byte].decode(errors="replace")


def line_of(node: Node) -> int:
    return node.start_point[0] + 1


def plain_string(node: Node, data: bytes) -> str | None:
    """The value of a string literal that has no escapes or fields."""
    if node.type != "string" or node.named_child_count != 3:
        return None
    start, content, _ = node.named_children
    if content.type != "string_content" or content.child_count:
        return None
    return text_of(content, data) if text_of(start, data)[0] in "\"'rRuU" else None


def breaks_line(node: Node, data: bytes) -> bool:
    """Whether an expression goes on to a new line outside its own brackets.

    The parser lets this pass where Python does not, and putting it in brackets would hide that.
    """
    stack = [node]
    while stack:
        node = stack.pop()
        if node.type in BRACKETED or node.start_point[0] == node.end_point[0]:
            continue
        end = node.start_byte
        for child in node.children:
            if _NEWLINE.search(data, end, child.start_byte):
                return True
            if child.type == "[":
                break
            end = child.end_byte
            stack.append(child)
    return False


def trusted_until(root: Node, data: bytes) -> int:
    """The offset from which an error may have made the parser mistake strings for code."""
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type == "string":
            return node.start_byte
        if node.is_error:
            strays = [child for child in node.children if child.type.startswith("string_")]
            if strays or (not node.child_count and set(text_of(node, data)) & set("\"'")):
                return node.start_byte
        stack.extend(child for child in reversed(node.children) if child.has_error)
    return len(data)
