"""From the text that a caller sent to a Script."""

import keyword
import re
from collections.abc import Mapping

from tree_sitter import Node

from toolcell.contract import Notice
from toolcell.script import forgiving
from toolcell.script.cleaning import dedent, unfence
from toolcell.script.model import KeyRead, Script, UnboundName
from toolcell.script.names import (
    BUILTINS,
    STANDARD_NAMES,
    NameAnalysis,
    find_imports,
    find_references,
)
from toolcell.script.rewriting import apply_edits, find_edits, in_order
from toolcell.script.syntax import breaks_line, line_of, parse, parts, text_of, trusted_until

_WORD = re.compile(r"[^\W\d]\w*")
_CALLED = re.compile(r"(?<![.\w])(\w++)\s*+\(")
# A script with none of these words, that calls only builtins, has no names to analyse.
_NOTABLE = frozenset(
    {"__import__", "actions", "asyncio", "await", "def", "import", "mcp", "return", "toolcell"}
)
_DOTTED = re.compile(r"\.[^\W\d]")
_TOOL_WORDS = frozenset({"actions", "call_raw", "call_tool", "mcp", "paginate", "skills"})
_GUARD = re.compile(rb"""__name__ *== *(["'])__main__\1""")
_BATCHING = frozenset({"islice", "paginate", "while"})
_INERT = BUILTINS | set(keyword.kwlist)
_NO_VALUE = frozenset({"assignment", "augmented_assignment", "named_expression", "yield"})
_DECLARATIONS = frozenset(
    {
        "class_definition",
        "decorated_definition",
        "function_definition",
        "future_import_statement",
        "import_from_statement",
        "import_statement",
    }
)


def prepare(text: str, *, forgive: bool = False, implied: Mapping[str, str] = {}) -> Script:
    """Clean, read and rewrite a script. Bad Python is left for the engine to report.

    `forgive` also rewrites the mistakes that have one meaning, and lists the unbound names.
    `implied` gives some of those a meaning, as in `Script`. Raises TooComplex.
    """
    source = _clean(text)
    data = source.encode()
    root = parse(source).root_node
    words = frozenset(_WORD.findall(source))
    statements = parts(root)
    last = _last_expression(root, statements, data)
    forgive = forgive and not root.has_error
    may_forgive = forgive and (_DOTTED.search(source) or not words.isdisjoint(STANDARD_NAMES))
    if (
        not may_forgive
        and words.isdisjoint(_NOTABLE)
        and _INERT.issuperset(_CALLED.findall(source))
    ):
        span = _span(last, data, data, 0)
        return Script(source=source, code=source, last_expression=span, words=words)

    analysis = NameAnalysis(root, data, implied)
    words = words.union(*(path.split(".") for path in implied.values()))
    is_valid = not root.has_error
    needs_hooks = "await" in words or "asyncio" in words or words >= _BATCHING
    edits = find_edits(root, analysis) if needs_hooks else []
    references = find_references(analysis, words, is_valid=is_valid)
    unbound: tuple[UnboundName, ...] = ()
    key_reads: tuple[KeyRead, ...] = ()
    if forgive:
        if names := analysis.unbound(words):
            unbound = forgiving.find_unbound(analysis, words, names)
        if implied:
            edits += forgiving.datetime_edits(analysis, implied)
        if "RuntimeError" in words and (references or not words.isdisjoint(_TOOL_WORDS)):
            edits += forgiving.runtime_error_edits(analysis, words)
        if attributes := analysis.value_attributes():
            fields, key_reads = forgiving.field_edits(root, analysis, words, attributes)
            edits += fields
    edits = in_order(edits, analysis) if edits else edits
    code = apply_edits(data, edits) if edits else data
    shift = sum(len(e.text) - e.drop for e in edits if e.offset < last.start_byte) if last else 0
    return Script(
        source=source,
        code=code.decode() if edits else source,
        last_expression=_span(last, data, code, shift),
        returns=analysis.returns(),
        words=words,
        imports=find_imports(analysis),
        references=references,
        warnings=_never_called(statements, analysis) if is_valid and "def" in words else (),
        unbound=unbound,
        implied=dict(implied),
        key_reads=key_reads,
    )


def _clean(text: str) -> str:
    """The script within `text`. Where that is in doubt, the engine gets to report the error."""
    if not text.isascii():
        # No engine can be sent a lone surrogate. In a string, its escape means the same.
        text = text.removeprefix("\ufeff").encode(errors="backslashreplace").decode()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "```" in text or "~~~" in text:
        text = unfence(text)
    return dedent(text) if text[:1] in " \t\f\n#" else text


def _last_expression(root: Node, statements: list[Node], data: bytes) -> Node | None:
    if statements and not root.has_error and (guarded := _guarded(statements[-1], data)):
        last = guarded[-1]
        if last.type != "expression_statement" or last.named_children[0].type in _NO_VALUE:
            return None
        return None if breaks_line(last, data) else last
    if not statements or (last := statements[-1]).type != "expression_statement":
        return None
    if last.has_error or last.named_children[0].type in _NO_VALUE:
        return None
    # The parser accepts a stray indent, and after an error it can lose track of blocks.
    row, column = last.start_point
    if column and not data[last.start_byte - column : last.start_byte].strip(b" \t"):
        return None
    if root.has_error and (column or trusted_until(root, data) < last.end_byte):
        return None
    return None if row != last.end_point[0] and breaks_line(last, data) else last


def _guarded(node: Node, data: bytes) -> list[Node]:
    """The statements under `if __name__ == "__main__":`, if it has no other branch."""
    if node.type != "if_statement" or len(branch := parts(node)) != 2:
        return []
    test, block = branch
    return parts(block) if _GUARD.fullmatch(data, test.start_byte, test.end_byte) else []


def _span(last: Node | None, data: bytes, code: bytes, shift: int) -> tuple[int, int] | None:
    """Where `last` is in `code`, in characters. No edit comes after it."""
    if last is None:
        return None
    start, end = last.start_byte + shift, last.end_byte + len(code) - len(data)
    if code.isascii():
        return start, end
    return len(code[:start].decode()), len(code[:end].decode())


def _never_called(statements: list[Node], analysis: NameAnalysis) -> tuple[Notice, ...]:
    functions = {
        text_of(node.named_children[0], analysis.data): node
        for node in statements
        if node.type == "function_definition"
    }
    if "main" in functions and not _mentions_main(statements, functions["main"], analysis.data):
        name = "main"
    elif functions and all(_only_declares(node, analysis.data) for node in statements):
        name = next(reversed(functions))
    else:
        return ()
    node = functions[name]
    call = f"await {name}" if node.children[0].type == "async" else name
    parameters = node.child_by_field_name("parameters")
    call += "(...)" if parameters and parts(parameters) else "()"
    message = f"`{name}` (line {line_of(node)}) is never called. End the script with `{call}`."
    return (Notice("never_called", message),)


def _mentions_main(statements: list[Node], main: Node, data: bytes) -> bool:
    stack = [node for node in statements if node != main]
    while stack:
        node = stack.pop()
        if node.type == "identifier" and text_of(node, data) == "main":
            return True
        stack += node.named_children
    return False


def _only_declares(node: Node, data: bytes) -> bool:
    """Whether a statement is a definition, an import, a docstring or a constant."""
    if node.type != "expression_statement":
        return node.type in _DECLARATIONS
    first = node.named_children[0]
    if first.type == "string":
        return node.start_byte == 0
    return first.type == "assignment" and data.find(b"(", node.start_byte, node.end_byte) < 0
