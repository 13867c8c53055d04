"""What a script's names are bound to, and the tools and modules that it mentions."""

import builtins
import re
from collections.abc import Mapping

from tree_sitter import Node

from toolcell.contract import Via
from toolcell.script.model import Import, Reference
from toolcell.script.syntax import TreeIndex, line_of, parts, plain_string, text_of

# Scripts run on a newer Python than the host may, and the host may lack `site`.
BUILTINS = frozenset(vars(builtins)) - {"_"} | {"PythonFinalizationError", "exit", "help", "quit"}

DICT_METHODS = frozenset(name for name in vars(dict) if not name.startswith("_"))
_MODULES = """
    base64 bisect calendar collections copy csv dataclasses decimal functools hashlib heapq
    itertools math operator random re statistics string sys time uuid
"""
_MEMBERS = {
    "collections": "Counter defaultdict deque namedtuple",
    "dataclasses": "dataclass",
    "datetime": "date datetime timedelta timezone",
    "decimal": "Decimal ROUND_HALF_UP",
    "itertools": "islice",
    "math": "ceil floor sqrt",
    "operator": "itemgetter",
    "statistics": "mean median",
}
STANDARD_NAMES = {
    **{module: module for module in _MODULES.split()},
    **{name: f"{module}.{name}" for module, names in _MEMBERS.items() for name in names.split()},
    "json_dumps": "json.dumps",
    "json_loads": "json.loads",
    "false": "builtins.False",
    "null": "builtins.None",
    "true": "builtins.True",
}
"""What a name means in a script that does not bind it. Both engines have all of these."""
_GIVEN = frozenset({"actions", "asyncio", "inputs", "json", "mcp", "skills", "toolcell"})

OTHER = "?"
DEFINED = "def"
_IMPORTED = ":"
_MAX_ALIASES = 4
_MAX_PATH = 6
MAX_NAME = 512
"""The longest dotted name. An alias would otherwise repeat a huge one at each of its uses."""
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


def targets(target: Node) -> list[Node]:
    """The names, attributes and subscripts in a target, or the names of parameters."""
    found, stack = [], [target]
    while stack:
        node = stack.pop()
        if node.type in _PATTERNS:
            stack += node.named_children
        elif node.type in _FIRST_IS_NAME:
            stack += node.named_children[:1]
        else:
            found.append(node)
    return found


class NameAnalysis:
    """Scopes are ignored: a name bound in two ways anywhere has no known meaning."""

    def __init__(self, root: Node, data: bytes, implied: Mapping[str, str] = {}) -> None:
        self.data = data
        self.index = index = TreeIndex(root, {"class_definition", "function_definition"})
        self.calls = index.nodes["call"]
        self.bindings = {name: {_IMPORTED + path} for name, path in implied.items()}
        self.imports: list[Import] = []
        self.starred: set[str] = set()
        """The modules of `from module import *`."""
        for node in index.of_type(*_STATEMENTS):
            if children := node.named_children:
                _STATEMENTS[node.type](self, node, children)

    def returns(self) -> bool:
        """Whether there is a `return` outside any function."""
        for node in self.index.nodes["return_statement"]:
            while (node := self.index.scopes[node.id]).type == "class_definition":
                pass
            if node.type != "function_definition":
                return True
        return False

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

    def is_ours(self, name: str) -> bool:
        """Whether a name that Toolcell gives is left as it is, or imported from Toolcell."""
        ours = {f"{_IMPORTED}mcp.{name}", f"{_IMPORTED}toolcell.{name}"}
        return self.bindings.get(name, ours) <= ours

    def unbound(self, words: frozenset[str]) -> set[str]:
        """Names with no binding that the standard library has, or that stand before a dot."""
        if any(module.partition(".")[0] != "mcp" for module in self.starred):
            return set()
        names = STANDARD_NAMES.keys() & words
        for node in self.index.nodes["attribute"]:
            owner = node.named_children[0]
            if owner.type in ("identifier", "list_splat"):
                names.add(text_of(owner, self.data).lstrip("* "))
        return {name for name in names - _GIVEN - BUILTINS if name not in self.bindings}

    def value_attributes(self) -> list[Node]:
        """Each `x.name` that is not called, unless `x` is a module, a server or a tool."""
        found = []
        for node in self.index.nodes["attribute"]:
            is_called = node == self.index.parents[node.id].child_by_field_name("function")
            if not is_called and not self.data.startswith(b"__", node.children[-1].start_byte):
                meaning = self.meaning(node) or "()"
                if "(" in meaning or meaning.removeprefix("toolcell.").startswith("inputs."):
                    found.append(node)
        return found

    def _bind(self, name: str, origin: str) -> None:
        self.bindings.setdefault(name, set()).add(origin)

    def _bind_targets(self, target: Node) -> None:
        for node in targets(target):
            if node.type == "identifier":
                self._bind(text_of(node, self.data), OTHER)
            elif node.type == "attribute" and (path := self.path(node)):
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

    def _imported(self, node: Node) -> list[tuple[str, str | None]]:
        names: list[tuple[str, str | None]] = []
        for child in node.children_by_field_name("name"):
            if child.type == "aliased_import":
                name, *_, alias = parts(child)
                names.append((self._dotted(name), text_of(alias, self.data)))
            else:
                names.append((self._dotted(child), None))
        return names

    def _import(self, node: Node, children: list[Node]) -> None:
        for module, alias in self._imported(node):
            self.imports.append(Import(module, line_of(node)))
            package = module.partition(".")[0]
            self._bind(alias or package, _IMPORTED + (module if alias else package))

    def _import_from(self, node: Node, children: list[Node]) -> None:
        source = node.child_by_field_name("module_name")
        module = self._dotted(source) if source else "__future__"
        names = self._imported(node)
        self.imports.append(Import(module, line_of(node), tuple(name for name, _ in names)))
        for name, alias in names:
            self._bind(alias or name, f"{_IMPORTED}{module}.{name}")
        if children[-1].type == "wildcard_import":
            self.starred.add(module)


_STATEMENTS = {
    "as_pattern": NameAnalysis._as,
    "assignment": NameAnalysis._assignment,
    "augmented_assignment": NameAnalysis._first,
    "case_pattern": NameAnalysis._case,
    "class_definition": NameAnalysis._definition,
    "for_in_clause": NameAnalysis._first,
    "for_statement": NameAnalysis._first,
    "function_definition": NameAnalysis._definition,
    "future_import_statement": NameAnalysis._import_from,
    "import_from_statement": NameAnalysis._import_from,
    "import_statement": NameAnalysis._import,
    "keyword_pattern": NameAnalysis._case,
    "lambda_parameters": NameAnalysis._all,
    "named_expression": NameAnalysis._first,
    "parameters": NameAnalysis._all,
    "splat_pattern": NameAnalysis._all,
    "type_alias_statement": NameAnalysis._first,
    "union_pattern": NameAnalysis._case,
}


_ROOT = re.compile(rb"\w{1,64}+(?=\.)")
_IMPORTERS = frozenset({"__import__", "builtins.__import__", "importlib.import_module"})
_ERRORS = ("ToolDenied.", "ToolError.")
_TOOL_HELPERS = frozenset({"call_tool", "call_raw", "paginate"})
_TAKE_A_TOOL = _TOOL_HELPERS | {f"toolcell.{name}" for name in _TOOL_HELPERS}


def find_references(
    analysis: NameAnalysis, words: frozenset[str], *, is_valid: bool
) -> tuple[Reference, ...]:
    """In source order. Bare names need a valid tree, since an error can hide a binding."""
    found: list[tuple[Node, Via, str]] = []
    bare = is_valid and not analysis.starred

    def note_name(node: Node) -> None:
        if node.type == "list_splat" and node.named_child_count:
            node = node.named_children[0]
        if node.type != "identifier":
            return
        name = text_of(node, analysis.data)
        if name not in analysis.bindings:
            if bare and name not in BUILTINS and name != "await":
                found.append((node, "bare", name))
        elif tool := _tool(analysis.meaning(node)):
            found.append((node, *tool))

    if "mcp" in words or "actions" in words:
        for node in analysis.index.nodes["attribute"]:
            # Most attributes are of plain variables, which their first word gives away.
            root = _ROOT.match(analysis.data, node.start_byte)
            if root and OTHER in analysis.bindings.get(root[0].decode(), ()):
                continue
            if tool := _tool(analysis.meaning(node)):
                found.append((node, *tool))
    takes_tools = not words.isdisjoint(_TOOL_HELPERS)
    for call in analysis.calls:
        callee = call.named_children[0]
        note_name(callee)
        if takes_tools and analysis.meaning(callee) in _TAKE_A_TOOL:
            first = _first_argument(call, analysis.data)
            if first and (name := plain_string(first, analysis.data)):
                found.append((first, "exact", name))
            elif first and text_of(callee, analysis.data).endswith("paginate"):
                note_name(first)
    found.sort(key=lambda item: item[0].start_byte)
    return tuple(dict.fromkeys(Reference(via, name, line_of(node)) for node, via, name in found))


def find_imports(analysis: NameAnalysis) -> tuple[Import, ...]:
    """Import statements, and calls that import a literal name, by line."""
    imports = list(analysis.imports)
    for call in analysis.calls if b"import" in analysis.data else ():
        if analysis.meaning(call.named_children[0]) in _IMPORTERS:
            first = _first_argument(call, analysis.data)
            if first and (module := plain_string(first, analysis.data)):
                imports.append(Import(module, line_of(call)))
    return tuple(sorted(imports, key=lambda item: item.line))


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
