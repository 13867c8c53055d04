"""One walk over a script's tree: what it binds, imports and calls."""

import builtins
import re

from tree_sitter import Node

from toolcell.script.model import Import
from toolcell.script.syntax import line_of, parts, text_of

# Scripts run on a newer Python than the host may, and the host may lack `site`.
BUILTINS = frozenset(vars(builtins)) - {"_"} | {"PythonFinalizationError", "exit", "help", "quit"}

OTHER = "?"
DEFINED = "def"
_IMPORTED = ":"
_FIELDS = re.compile(rb"(?i)r?[ft]")
_MAX_ALIASES = 4
_MAX_PATH = 6
MAX_NAME = 512
"""Of a dotted name. An alias would otherwise repeat a huge one at each of its uses."""
_PATTERNS = frozenset(
    {
        "as_pattern_target",
        "dictionary_splat_pattern",
        "expression_list",
        "lambda_parameters",
        "list",
        "list_pattern",
        "list_splat",
        "list_splat_pattern",
        "parameters",
        "parenthesized_expression",
        "pattern_list",
        "splat_pattern",
        "tuple",
        "tuple_pattern",
        "type",
    }
)
_FIRST_IS_NAME = frozenset(
    {"default_parameter", "generic_type", "typed_default_parameter", "typed_parameter"}
)


class Outline:
    """Scopes are ignored: a name bound in two ways anywhere has no known meaning."""

    __slots__ = ("attributes", "bindings", "calls", "data", "imports", "returns", "starred")

    def __init__(self, root: Node, data: bytes) -> None:
        self.data = data
        self.bindings: dict[str, set[str]] = {}
        self.imports: list[Import] = []
        self.calls: list[Node] = []
        self.attributes: list[Node] = []
        self.returns = False
        self.starred: set[str] = set()
        """The modules of `from module import *`."""
        self._walk(root)

    def _walk(self, root: Node) -> None:
        function_end = 0
        stack = [root]
        while stack:
            node = stack.pop()
            kind = node.type
            if kind == "identifier":
                continue
            if kind == "string" and not _FIELDS.match(self.data, node.start_byte):
                continue
            children = node.named_children
            if kind == "call":
                self.calls.append(node)
            elif kind == "attribute":
                self.attributes.append(node)
                children = children[:1]
            elif kind in _STATEMENTS and children:
                if kind == "function_definition":
                    function_end = max(function_end, node.end_byte)
                _STATEMENTS[kind](self, node, children)
            elif kind == "return_statement" and node.start_byte >= function_end:
                self.returns = True
            stack += children[::-1]

    def path(self, node: Node) -> list[str] | None:
        """`["a", "b", "c"]` for `a.b.c`, as written."""
        if node.end_byte - node.start_byte > MAX_NAME:
            return None
        names: list[str] = []
        while node.type == "attribute" and len(names) < _MAX_PATH:
            children = node.named_children
            names.append(text_of(children[-1], self.data))
            node = children[0]
        # The parser binds the star of `[*a.b()]` to `a`.
        if node.type == "list_splat" and node.named_child_count:
            node = node.named_children[0]
        if node.type != "identifier":
            return None
        names.append(text_of(node, self.data))
        names.reverse()
        return names

    def meaning(self, node: Node) -> str | None:
        """The dotted name with its aliases undone, or None if the script gives it another value."""
        path = self.path(node)
        if not path:
            return None
        for _ in range(_MAX_ALIASES):
            origins = self.bindings.get(path[0].removesuffix("()"))
            if not origins:
                return ".".join(path)
            if len(origins) > 1 or OTHER in origins or DEFINED in origins:
                return None
            (origin,) = origins
            if path[0].endswith("()"):
                origin += "()"
            if origin[0] == _IMPORTED:
                return ".".join([origin[1:], *path[1:]])
            path[:1] = origin.split(".")
        return None

    def _bind(self, name: str, origin: str) -> None:
        self.bindings.setdefault(name, set()).add(origin)

    def _bind_targets(self, target: Node) -> None:
        stack = [target]
        while stack:
            node = stack.pop()
            kind = node.type
            if kind == "identifier":
                self._bind(text_of(node, self.data), OTHER)
            elif kind in _PATTERNS:
                stack += node.named_children
            elif kind in _FIRST_IS_NAME:
                stack += node.named_children[:1]
            elif kind == "attribute" and (path := self.path(node)):
                # After `asyncio.gather = ...`, nothing is known of `asyncio`.
                self._bind(path[0], OTHER)

    def _bind_value(self, target: Node, value: Node | None) -> None:
        if target.type == "identifier" and value is not None:
            called = value.type == "call"
            if path := self.path(value.named_children[0] if called else value):
                self._bind(text_of(target, self.data), ".".join(path) + "()" * called)
                return
        self._bind_targets(target)

    def _assignment(self, node: Node, children: list[Node]) -> None:
        self._bind_value(children[0], node.child_by_field_name("right"))

    def _first(self, node: Node, children: list[Node]) -> None:
        self._bind_targets(node.child_by_field_name("left") or children[0])

    def _all(self, node: Node, children: list[Node]) -> None:
        self._bind_targets(node)

    def _definition(self, node: Node, children: list[Node]) -> None:
        self._bind(text_of(children[0], self.data), DEFINED)

    def _as(self, node: Node, children: list[Node]) -> None:
        alias = children[-1]
        if alias.type == "as_pattern_target" and alias.named_child_count == 1:
            self._bind_value(alias.named_children[0], children[0])
        else:
            self._bind_targets(alias)

    def _case(self, node: Node, children: list[Node]) -> None:
        for child in children:
            if child.type == "dotted_name" and child.named_child_count == 1:
                self._bind_targets(child.named_children[0])

    def _dotted(self, node: Node) -> str:
        return "".join(text_of(node, self.data).replace("\\", "").split())[:MAX_NAME]

    def _names(self, node: Node) -> list[tuple[str, str | None]]:
        names: list[tuple[str, str | None]] = []
        for child in node.children_by_field_name("name"):
            if child.type == "aliased_import":
                name, *_, alias = parts(child)
                names.append((self._dotted(name), text_of(alias, self.data)))
            else:
                names.append((self._dotted(child), None))
        return names

    def _import(self, node: Node, children: list[Node]) -> None:
        for module, alias in self._names(node):
            self.imports.append(Import(module, line_of(node)))
            package = module.partition(".")[0]
            self._bind(alias or package, _IMPORTED + (module if alias else package))

    def _import_from(self, node: Node, children: list[Node]) -> None:
        source = node.child_by_field_name("module_name")
        module = self._dotted(source) if source else "__future__"
        names = self._names(node)
        self.imports.append(Import(module, line_of(node), tuple(name for name, _ in names)))
        for name, alias in names:
            self._bind(alias or name, f"{_IMPORTED}{module}.{name}")
        if children[-1].type == "wildcard_import":
            self.starred.add(module)


_STATEMENTS = {
    "as_pattern": Outline._as,
    "assignment": Outline._assignment,
    "augmented_assignment": Outline._first,
    "case_pattern": Outline._case,
    "class_definition": Outline._definition,
    "for_in_clause": Outline._first,
    "for_statement": Outline._first,
    "function_definition": Outline._definition,
    "future_import_statement": Outline._import_from,
    "import_from_statement": Outline._import_from,
    "import_statement": Outline._import,
    "keyword_pattern": Outline._case,
    "lambda_parameters": Outline._all,
    "named_expression": Outline._first,
    "parameters": Outline._all,
    "splat_pattern": Outline._all,
    "type_alias_statement": Outline._first,
    "union_pattern": Outline._case,
}
