"""A script that is being rewritten for Monty: its tree, its names, and the edits so far."""

from collections import defaultdict
from functools import cached_property

from tree_sitter import Node

from toolcell.contract import Notice
from toolcell.engines.base import Job
from toolcell.script import Script
from toolcell.script.syntax import TreeIndex, line_of, parse, parts

_SCOPES = frozenset({"function_definition", "class_definition", "lambda"})
_IMPORTS = frozenset({"import_statement", "import_from_statement", "future_import_statement"})
# Annotations are never evaluated, and an import holds no expression.
_CLOSED = _IMPORTS | {"type", "type_parameter"}
_BINDING_PARENTS = frozenset(
    {
        "as_pattern_target",
        "dictionary_splat_pattern",
        "dotted_name",
        "lambda_parameters",
        "list_pattern",
        "list_splat_pattern",
        "parameters",
        "pattern_list",
        "splat_pattern",
        "tuple_pattern",
        "typed_parameter",
    }
)
_ASSIGNING = frozenset({"assignment", "augmented_assignment", "for_in_clause", "for_statement"})
_MAX_NOTICES = 5


class Unsupported(Exception):
    """The script needs something that Monty lacks."""

    def __init__(self, feature: str, line: int | None, hint: str | None = None) -> None:
        super().__init__(feature)
        self.feature = feature
        self.line = line
        self.hint = hint


class MontySource:
    """Edits keep every line where it was."""

    def __init__(self, script: Script, job: Job, *, is_skill: bool) -> None:
        self.script = script
        self.is_skill = is_skill
        self.skills = job.skills.keys()
        self.given = frozenset(job.tools) | self.skills
        """The bare names of tools and skills."""
        self.data = script.code.encode()
        self.root = parse(script.code).root_node
        self._index = TreeIndex(self.root, _SCOPES, skip=_CLOSED)
        self.nodes = self._index.nodes
        self.reads: defaultdict[str, list[Node]] = defaultdict(list)
        self.variables: set[str] = set()
        self.functions: defaultdict[str, list[Node]] = defaultdict(list)
        self.classes: dict[str, Node] = {}
        self.imported: dict[str, str] = {}
        """A name that an import binds, and the dotted path that it stands for."""
        self.header: list[tuple[str, int | None]] = []
        """Statements that run first, each with the line of the script that it is about."""
        self.shims: defaultdict[str, set[str]] = defaultdict(set)
        self.notices: list[Notice] = []
        self._edits: list[tuple[int, int, int, int, int, bytes]] = []
        for node in self.nodes["identifier"]:
            self._name(node)

    def _name(self, node: Node) -> None:
        name, parent = self.text(node), self.parent(node)
        kind = parent.type
        if kind in _BINDING_PARENTS:
            self.variables.add(name)
        elif node == parent.child_by_field_name("name"):
            if kind == "function_definition":
                self.functions[name].append(parent)
            elif kind == "class_definition":
                self.classes[name] = parent
            elif kind != "keyword_argument":
                self.variables.add(name)
        elif kind in _ASSIGNING and node == parent.child_by_field_name("left"):
            self.variables.add(name)
        elif kind != "attribute" or node != parent.child_by_field_name("attribute"):
            self.reads[name].append(node)

    def text(self, node: Node) -> str:
        return self.data[self.start(node) : node.end_byte].decode()

    def start(self, node: Node) -> int:
        """The parser sometimes reads `*a.b()` as `(*a).b()`."""
        start = node.start_byte
        while self.data[start : start + 1] == b"*":
            start += 1
        return start

    def parent(self, node: Node) -> Node:
        return self._index.parents.get(node.id, self.root)

    def scope(self, node: Node) -> Node | None:
        """The function, lambda or class that holds a node."""
        scope = self._index.scopes[node.id]
        return None if scope == self.root else scope

    def binds(self, name: str) -> bool:
        return self.defines(name) or name in self.imported

    def defines(self, name: str) -> bool:
        return name in self.variables or name in self.functions or name in self.classes

    @cached_property
    def attributes(self) -> dict[str, list[Node]]:
        """Each `x.NAME`, by name."""
        found = defaultdict(list)
        for node in self.nodes["attribute"]:
            found[self.text(field(node, "attribute"))].append(node)
        return dict(found)

    def path(self, node: Node) -> str:
        """What a name or `module.name` means: `json.loads`, `sum`, or "" for the script's own."""
        owner = field(node, "object") if node.type == "attribute" else node
        if owner.type not in ("identifier", "list_splat") or self.defines(name := self.text(owner)):
            return ""
        path = self.imported.get(name, name)
        return path if owner is node else f"{path}.{self.text(field(node, 'attribute'))}"

    def is_hook(self, node: Node, hook: str) -> bool:
        if node.type != "call":
            return False
        function = field(node, "function")
        return function.type in ("identifier", "list_splat") and self.text(function) == hook

    def callee(self, call: Node) -> Node:
        """What a call calls, seen through `_tc_later`."""
        function = field(call, "function")
        return arguments(function)[0] if self.is_hook(function, "_tc_later") else function

    def call_of(self, callee: Node) -> Node | None:
        """The call that calls a node, if there is one."""
        parent = self.parent(callee)
        if parent.type == "argument_list" and self.is_hook(self.parent(parent), "_tc_later"):
            callee = self.parent(parent)
            parent = self.parent(callee)
        return parent if parent.type == "call" and field(parent, "function") == callee else None

    def calls_to(self, builtin: str) -> list[Node]:
        if builtin not in self.reads or self.binds(builtin):
            return []
        return [call for node in self.reads[builtin] if (call := self.call_of(node))]

    def consumer(self, node: Node) -> Node | None:
        """The call that has a node as a positional argument."""
        parent = self.parent(node)
        if parent.type == "argument_list":
            return self.parent(parent)
        return parent if parent.type == "call" and field(parent, "arguments") == node else None

    def shim(self, module: str, name: str) -> str:
        """Load `name` from runtimes/monty/tc_MODULE.py, and give the name that it goes by."""
        self.shims[module].add(name)
        return f"_tc_{module}_{name}"

    def warn_of_difference(self, node: Node, message: str) -> None:
        if len(self.notices) < _MAX_NOTICES:
            text = f"Line {line_of(node)}: on Monty, {message}. The Wasm engine matches CPython."
            self.notices.append(Notice("engine_difference", text))

    def wrap(self, node: Node, before: str, after: str = ")") -> None:
        self.surround(self.start(node), node.end_byte, before, after)

    def surround(self, start: int, end: int, before: str, after: str) -> None:
        """Of two wrappings of one span, the later goes outside."""
        order = len(self._edits)
        self._edits.append((start, 1, start - end, -order, start, before.encode()))
        self._edits.append((end, 0, end - start, order, end, after.encode()))

    def replace(self, node: Node, text: str) -> None:
        self.splice(self.start(node), node.end_byte, text)

    def splice(self, start: int, end: int, text: str) -> None:
        joined = text.encode() + b" \\\n" * self.data.count(b"\n", start, end)
        if joined.endswith(b"\n"):
            joined += b" "
        self._edits.append((start, 2, 0, len(self._edits), end, joined))

    def code(self) -> str:
        pieces, done = [], 0
        for start, *_, end, text in sorted(self._edits):
            if start >= done:
                pieces += [self.data[done:start], text]
                done = end
        return b"".join([*pieces, self.data[done:]]).decode()


def field(node: Node, name: str) -> Node:
    """A child that the grammar requires."""
    child = node.child_by_field_name(name)
    if child is None:
        raise Unsupported("this syntax", line_of(node))
    return child


def arguments(call: Node) -> list[Node]:
    given = field(call, "arguments")
    return parts(given) if given.type == "argument_list" else [given]


def token(node: Node, kind: str) -> Node | None:
    return next((child for child in node.children if child.type == kind), None)
