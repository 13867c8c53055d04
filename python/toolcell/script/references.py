"""The tools and modules that a script names, for refusals before it runs."""

import re

from tree_sitter import Node

from toolcell.contract import Via
from toolcell.script.model import Import, Reference
from toolcell.script.outline import BUILTINS, OTHER, Outline
from toolcell.script.syntax import line_of, parts, plain_string, text_of

_ROOT = re.compile(rb"\w{1,64}+(?=\.)")
_IMPORTERS = frozenset({"__import__", "builtins.__import__", "importlib.import_module"})
_ERRORS = ("ToolDenied.", "ToolError.")
_TAKE_A_TOOL = frozenset({"call_tool", "paginate", "toolcell.call_tool", "toolcell.paginate"})


def find_references(
    outline: Outline, words: frozenset[str], *, sound: bool
) -> tuple[Reference, ...]:
    """In source order. Bare names need a `sound` tree, since an error can hide a binding."""
    found: list[tuple[Node, Via, str]] = []
    bare = sound and not outline.starred

    def note_name(node: Node) -> None:
        if node.type == "list_splat" and node.named_child_count:
            node = node.named_children[0]
        if node.type != "identifier":
            return
        name = text_of(node, outline.data)
        if name not in outline.bindings:
            if bare and name not in BUILTINS and name != "await":
                found.append((node, "bare", name))
        elif tool := _tool(outline.meaning(node)):
            found.append((node, *tool))

    if "mcp" in words or "actions" in words:
        for node in outline.attributes:
            # Most attributes are of plain variables, which their first word gives away.
            root = _ROOT.match(outline.data, node.start_byte)
            if root and OTHER in outline.bindings.get(root[0].decode(), ()):
                continue
            if tool := _tool(outline.meaning(node)):
                found.append((node, *tool))
    takes_tools = "call_tool" in words or "paginate" in words
    for call in outline.calls:
        callee = call.named_children[0]
        note_name(callee)
        if takes_tools and outline.meaning(callee) in _TAKE_A_TOOL:
            first = _first_argument(call, outline.data)
            if first and (name := plain_string(first, outline.data)):
                found.append((first, "exact", name))
            elif first and text_of(callee, outline.data).endswith("paginate"):
                note_name(first)
    found.sort(key=lambda item: item[0].start_byte)
    return tuple(dict.fromkeys(Reference(via, name, line_of(node)) for node, via, name in found))


def find_imports(outline: Outline, words: frozenset[str]) -> tuple[Import, ...]:
    """Import statements, and calls that import a literal name, by line."""
    imports = list(outline.imports)
    if "__import__" in words or "import_module" in words:
        for call in outline.calls:
            if outline.meaning(call.named_children[0]) in _IMPORTERS:
                first = _first_argument(call, outline.data)
                if first and (module := plain_string(first, outline.data)):
                    imports.append(Import(module, line_of(call)))
        imports.sort(key=lambda item: item.line)
    return tuple(imports)


def _tool(meaning: str | None) -> tuple[Via, str] | None:
    if not meaning or "(" in meaning or ".__" in meaning:
        return None
    root, _, name = meaning.removeprefix("toolcell.").partition(".")
    if root == "mcp" and name.count(".") == 1 and not name.startswith(_ERRORS):
        return "mcp", name
    if root == "actions" and name and "." not in name:
        return "actions", name
    return None


def _first_argument(call: Node, data: bytes) -> Node | None:
    arguments = call.named_children[-1]
    if arguments.type != "argument_list" or not (given := parts(arguments)):
        return None
    first = given[0]
    if first.type != "keyword_argument":
        return first
    keyword, *_, value = first.named_children
    return value if text_of(keyword, data) == "name" else None
