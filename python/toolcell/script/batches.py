"""`while batch := list(islice(rows, n))` ends only if `rows` is used up, which a list never is."""

from bisect import bisect_right

from tree_sitter import Node

from toolcell.script.outline import Outline
from toolcell.script.rewriting import Edit
from toolcell.script.syntax import parts, text_of


def keep_as_iterators(root: Node, outline: Outline) -> list[Edit]:
    """Puts `iter(...)` around each stored `paginate` that a `while` loop takes batches from."""
    loops: list[Node] = []
    stored: list[tuple[Node, Node]] = []
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type == "while_statement" and not (loops and node.start_byte < loops[-1].end_byte):
            loops.append(node)
        elif node.type == "assignment":
            value = node.child_by_field_name("right")
            if value and value.type == "call" and _calls(value, outline, "paginate"):
                stored.append((node.named_children[0], value))
        stack += node.named_children[::-1]
    batched = set()
    for call in outline.calls:
        if _calls(call, outline, "islice") and len(given := parts(call.named_children[-1])) == 2:
            at = bisect_right(loops, call.start_byte, key=lambda loop: loop.start_byte)
            if at and call.start_byte < loops[at - 1].end_byte and given[0].type == "identifier":
                batched.add(text_of(given[0], outline.data))
    return [
        edit
        for target, call in stored
        if target.type == "identifier" and text_of(target, outline.data) in batched
        for edit in (Edit(call.start_byte, -1, b"iter("), Edit(call.end_byte, 0, b")"))
    ]


def _calls(call: Node, outline: Outline, name: str) -> bool:
    meaning = outline.meaning(call.named_children[0])
    return meaning in (name, f"itertools.{name}", f"toolcell.{name}")
