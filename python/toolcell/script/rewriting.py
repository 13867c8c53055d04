"""Puts the hooks into a script without moving any of it to another line."""

import re
from bisect import bisect_right
from typing import NamedTuple

from tree_sitter import Node

from toolcell.script.deferral import AwaitAnalysis
from toolcell.script.names import NameAnalysis
from toolcell.script.syntax import (
    BRACKETED,
    NOT_PRIMARY,
    TooComplex,
    TreeIndex,
    breaks_line,
    inside,
    parts,
    text_of,
    trusted_until,
)

_GOES_ON = re.compile(rb"""[ \t]*+[.(\["']""")
_NEEDS_QUOTING = re.compile(rb"[{}\\\n]")
_MAX_CLIMB = 50
_MAX_LABEL_GROWTH = 4


class Edit(NamedTuple):
    """At `offset`, `text` goes in and `drop` bytes go out. `order` settles equal offsets."""

    offset: int
    order: int
    text: bytes
    drop: int = 0


def find_edits(root: Node, analysis: NameAnalysis) -> list[Edit]:
    """The edits for `await`, deferred calls and batches."""
    data, index = analysis.data, analysis.index
    operands = (_operand(node, data) for node in index.nodes["await"])
    wraps = [(operand, b"_tc_await(") for operand in operands if operand]
    edits = []
    if root.has_error:
        # Either the script is wrong or it is newer than the grammar. Then `await` must still
        # work, but a use of a variable may be hidden, so every call blocks.
        end = trusted_until(root, data)
        wraps = [
            (node, hook)
            for node, hook in wraps
            if node.end_byte <= end and not node.has_error
            if not _GOES_ON.match(data, node.end_byte)
        ]
    else:
        wraps += [
            (call.named_children[0], b"_tc_later(") for call in AwaitAnalysis(analysis).deferred()
        ]
        edits += _batch_edits(analysis)
    for node, hook in wraps:
        if not breaks_line(node, data) or _in_brackets(node, index):
            start, end = node.start_byte, node.end_byte
            gap = b" " if data[start - 1 : start].isalpha() else b""
            edits += [Edit(start, len(data) - end + 1, gap + hook), Edit(end, 0, b")")]
    return edits


def in_order(edits: list[Edit], analysis: NameAnalysis) -> list[Edit]:
    """The edits, with those that keep each f-string's labels. Raises TooComplex."""
    return sorted(edits + _keep_labels(analysis.index, sorted(edits), analysis.data))


def _batch_edits(analysis: NameAnalysis) -> list[Edit]:
    """`while batch := list(islice(rows, n))` ends only if `islice` uses up a stored `paginate`."""
    data, index = analysis.data, analysis.index

    def calls(node: Node | None, *names: str) -> bool:
        return bool(
            node and node.type == "call" and analysis.meaning(node.named_children[0]) in names
        )

    stored = {
        text_of(node.named_children[0], data)
        for node in index.nodes["assignment"]
        if calls(node.child_by_field_name("right"), "paginate", "toolcell.paginate")
    }
    slices = {
        call: name
        for call in (analysis.calls if stored else ())
        if calls(call, "islice", "itertools.islice")
        if len(given := parts(call.named_children[-1])) == 2
        if (name := text_of(given[0], data)) in stored
    }
    ordered = list(slices)
    in_loops = {call for loop in index.nodes["while_statement"] for call in inside(ordered, loop)}
    batched = {slices[call] for call in in_loops}
    lengths = [
        c
        for c in analysis.calls
        if calls(c, "len", "builtins.len") and _argument(c, data) in batched
    ]
    measured = {_argument(call, data) for call in lengths}
    # `batch = list(islice(rows, n))` before the loop takes its first batch. Any other such call
    # does too, unless `len` shows that the script takes the rows for a list.
    targets = {_target(call, index, data) for call in in_loops} - {None}
    hooks = dict.fromkeys(lengths, b"_tc_len") | dict.fromkeys(in_loops, b"_tc_take")
    for call, name in slices.items():
        if name in batched and (name not in measured or _target(call, index, data) in targets):
            hooks.setdefault(call, b"_tc_peek")
    edits = []
    for call, hook in hooks.items():
        callee = call.named_children[0]
        if b"\n" not in (text := data[callee.start_byte : callee.end_byte].lstrip(b"* ")):
            edits.append(Edit(callee.end_byte - len(text), len(data) + 2, hook, len(text)))
    return edits


def _argument(call: Node, data: bytes) -> str | None:
    given = parts(call.named_children[-1])
    return text_of(given[0], data) if len(given) == 1 else None


def _target(node: Node, index: TreeIndex, data: bytes) -> str | None:
    """The variable to which the expression around `node` is assigned."""
    for _ in range(_MAX_CLIMB):
        if (parent := index.parents.get(node.id)) is None:
            break
        if parent.type in ("assignment", "named_expression"):
            return text_of(parent.named_children[0], data)
        node = parent
    return None


def apply_edits(data: bytes, edits: list[Edit]) -> bytes:
    pieces = []
    end = 0
    for edit in edits:
        pieces += [data[end : edit.offset], edit.text]
        end = edit.offset + edit.drop
    return b"".join(pieces) + data[end:]


def _operand(node: Node, data: bytes) -> Node | None:
    """What Python awaits. The parser takes in more: all of `a ** b`, and the invalid `-a`."""
    inner = parts(node)
    if len(inner) != 1 or NOT_PRIMARY.match(data, inner[0].start_byte):
        return None
    operand = inner[0]
    while operand.type == "binary_operator":
        operand = operand.named_children[0]
    return operand


def _in_brackets(node: Node, index: TreeIndex) -> bool:
    for _ in range(_MAX_CLIMB):
        parent = index.parents.get(node.id)
        if parent is None:
            break
        if parent.type in BRACKETED or parent.type in ("parameters", "with_clause"):
            return True
        if parent.type == "subscript" and parent.start_byte != node.start_byte:
            return True
        node = parent
    return False


def _keep_labels(index: TreeIndex, edits: list[Edit], data: bytes) -> list[Edit]:
    """`f"{await x=}"` prints its own source, so it becomes `f"await x={await ...!r}"`."""
    offsets = [edit.offset for edit in edits]
    room = _MAX_LABEL_GROWTH * len(data)
    added = []
    for field in index.of_type("interpolation", "format_expression"):
        start = field.start_byte
        children = field.children
        kinds = [child.type for child in children]
        if "=" not in kinds or field.has_error:
            continue
        equals, following = children[kinds.index("=") : kinds.index("=") + 2]
        if bisect_right(offsets, start) == bisect_right(offsets, equals.start_byte):
            continue
        label = data[start + 1 : following.start_byte]
        room -= len(label)
        if room < 0:
            raise TooComplex("The script nests f-string fields with `=` too deeply. Flatten them.")
        string = index.parents[field.id]
        quote = data[string.end_byte - 1 : string.end_byte]
        plain = string.type == "string" and quote not in label and data[start - 1] != ord("\\")
        if not plain or _NEEDS_QUOTING.search(label):
            label = b"{%b}" % repr(label.decode()).encode()
        spaces = following.start_byte - equals.start_byte
        drop = 1 if b"\n" in data[equals.start_byte : following.start_byte] else spaces
        conversion = b"!r" if following.type == "}" else b""
        added += [Edit(start, 1, label), Edit(equals.start_byte, 1, conversion, drop)]
    return added
