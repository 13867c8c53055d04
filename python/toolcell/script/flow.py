"""Finds the expressions that may hold a tool's result, the inputs, or a part of either.

It need not be exact. An expression that it misses fails as plain Python does, and one that it takes
for a result in error is only slower.
"""

from collections import defaultdict

from tree_sitter import Node

from toolcell.script.functions import receiver
from toolcell.script.names import BUILTINS, DICT_METHODS, NameAnalysis, targets
from toolcell.script.syntax import TreeIndex, parts, text_of

_COMPREHENSIONS = frozenset(
    {"dictionary_comprehension", "generator_expression", "list_comprehension", "set_comprehension"}
)
_SCOPES = _COMPREHENSIONS | {"for_statement", "function_definition", "lambda"}
_CARRIERS = _COMPREHENSIONS | {
    *("await", "boolean_operator", "dictionary", "dictionary_splat", "expression_list", "list"),
    *("list_splat", "parenthesized_expression", "tuple"),
}
_CARRIED_FIELD = {"attribute": "object", "lambda": "body", "pair": "value", "subscript": "value"}
_ASSIGNING = frozenset({"assignment", "augmented_assignment", "for_in_clause", "for_statement"})
_PASS_ON = frozenset(
    {
        *("dict", "enumerate", "filter", "getattr", "iter", "list", "map", "max", "min", "next"),
        *("reversed", "sorted", "sum", "tuple", "zip"),
        *("ast", "asyncio", "collections", "copy", "functools", "heapq", "itertools", "random"),
    }
)
_SOURCES = frozenset({"actions", "mcp", "skills", "toolcell"})
_STORING = frozenset({"add", "append", "appendleft", "extend", "insert", "setdefault", "update"})
_MAX_CLIMB = 50
_MAX_ARGUMENTS = 16

_Variable = tuple[int, str]
"""The id of the loop, comprehension or function that declares a name (else 0), and the name."""


class ResultFlow:
    """A container counts as what it holds, and a function as what it returns."""

    def __init__(self, root: Node, analysis: NameAnalysis) -> None:
        self._analysis, self._data = analysis, analysis.data
        index = TreeIndex(root, _SCOPES, skip={"import_from_statement", "import_statement", "type"})
        self._parents, self._scopes = index.parents, index.scopes
        self._declared = {
            (self._scopes[name.id].id, text_of(name, self._data))
            for node in index.of_type("for_in_clause", "for_statement", "function_definition")
            + index.nodes["lambda"]
            for name in _declared_by(node)
            if name.type == "identifier"
        }
        self._uses: defaultdict[_Variable, list[Node]] = defaultdict(list)
        self._functions: defaultdict[str, list[Node]] = defaultdict(list)
        self._found: set[int] = set()
        self._entered: set[int] = set()
        self._waiting: list[Node] = []
        for node in index.of_type("class_definition", "function_definition", "lambda"):
            self._note_function(node)
        for node in index.nodes["identifier"]:
            self._note_name(node)
        self._waiting += [
            node for node in index.nodes["attribute"] if analysis.meaning(node) == "json.loads"
        ]
        while self._waiting:
            if (node := self._waiting.pop()).id not in self._found:
                self._found.add(node.id)
                self._spread(node)

    def __contains__(self, node: Node) -> bool:
        return node.id in self._found

    def _note_function(self, node: Node) -> None:
        named = self._parents[node.id] if node.type == "lambda" else node
        if node.type != "lambda" or named.type == "assignment":
            name = text_of(named.named_children[0], self._data)
            owner = self._analysis.index.scopes[node.id]
            if name == "__init__" and owner.type == "class_definition":
                name = text_of(owner.named_children[0], self._data)
            self._functions[name].append(node)

    def _note_name(self, node: Node) -> None:
        name, parent = text_of(node, self._data), self._parents[node.id]
        if parent.type == "attribute" and node != parent.named_children[0]:
            if name not in DICT_METHODS:
                self._uses[0, name].append(parent)
        elif parent.type != "keyword_argument" or node != parent.named_children[0]:
            self._uses[self._variable(name, node)].append(node)
            if name in self._analysis.bindings:
                meaning = self._analysis.meaning(node) or ""
                is_source = meaning.partition(".")[0] in _SOURCES or meaning == "json.loads"
            else:
                is_source = name not in BUILTINS and name not in ("asyncio", "json")
            if is_source:
                self._waiting.append(node)

    def _variable(self, name: str, at: Node) -> _Variable:
        for _ in range(_MAX_CLIMB):
            at = self._scopes[at.id]
            if (at.id, name) in self._declared:
                return at.id, name
        return 0, name

    def _assign(self, target: Node) -> None:
        for node in targets(target):
            for _ in range(_MAX_CLIMB):
                if node.type not in ("call", "subscript"):
                    break
                node = node.named_children[0]
                if node.type == "attribute" and self._parents[node.id].type == "call":
                    node = node.named_children[0]
            if node.type == "attribute":
                self._waiting += self._uses.pop((0, self._label(node)), ())
            elif node.type == "identifier" and (name := text_of(node, self._data)) != "self":
                self._waiting += self._uses.pop(self._variable(name, node), ())
                if (scope := self._scopes[node.id]).type == "for_statement":
                    self._waiting += self._uses.pop(self._variable(name, scope), ())

    def _label(self, node: Node) -> str:
        """The last name of `a.b.c`."""
        return text_of(node.child_by_field_name("attribute") or node, self._data)

    def _spread(self, node: Node) -> None:
        """Pass a result on to the expression or the variable that takes it."""
        parent = self._parents[node.id]
        kind, field = parent.type, parent.child_by_field_name
        if _carries(parent, node):
            self._waiting.append(parent)
        elif kind == "named_expression" and node == field("value"):
            self._assign(parent.named_children[0])
            self._waiting.append(parent)
        elif kind in _ASSIGNING and (left := field("left")) and node != left:
            self._assign(left)
            self._waiting += [parent] if kind == "assignment" else []
        elif kind in ("return_statement", "yield"):
            function = self._analysis.index.scopes[parent.id]
            if function.type == "function_definition":
                self._assign(function.named_children[0])
        elif kind == "keyword_argument":
            self._waiting += [parent] if text_of(parent.children[0], self._data) != "key" else []
        elif kind == "call" and node == field("function"):
            self._waiting.append(parent)
            self._call_back(parent)
        elif kind in ("argument_list", "call"):
            call = parent if kind == "call" else self._parents[parent.id]
            if call.type == "call":
                self._passed(node, call)

    def _passed(self, argument: Node, call: Node) -> None:
        callee = call.named_children[0]
        name, meaning = self._label(callee), self._analysis.meaning(callee) or ""
        for function in self._functions.get(name, ())[:_MAX_ARGUMENTS]:
            self._receive(function, call, argument)
        self._call_back(call)
        if callee.type == "attribute" and name in _STORING:
            self._assign(callee.named_children[0])
        elif meaning.partition(".")[0] in _PASS_ON and "(" not in meaning:
            self._waiting.append(call)

    def _receive(self, function: Node, call: Node, argument: Node) -> None:
        given = call.named_children[-1]
        is_method = self._analysis.index.scopes[function.id].type == "class_definition"
        declared = function.child_by_field_name("parameters") or given
        count = max(given.named_child_count, declared.named_child_count)
        is_placed = not is_method and count <= _MAX_ARGUMENTS
        if is_placed and (parameter := receiver(function, given, argument, self._data)):
            self._assign(parameter)
        else:
            self._enter(function)

    def _call_back(self, call: Node) -> None:
        """A function that is passed beside a result may be called with its parts."""
        if call.id in self._entered:
            return
        self._entered.add(call.id)
        for argument in parts(call.named_children[-1]):
            node = argument.named_children[-1] if argument.type == "keyword_argument" else argument
            named = self._functions.get(self._label(node), ())[:_MAX_ARGUMENTS]
            for function in [node] if node.type == "lambda" else named:
                self._enter(function)

    def _enter(self, function: Node) -> None:
        """Any parameter of a function, or any field of a dataclass, may take a result."""
        if function.id in self._entered:
            return
        self._entered.add(function.id)
        if parameters := function.child_by_field_name("parameters"):
            self._assign(parameters)
        elif function.type == "class_definition":
            for statement in parts(function.named_children[-1]):
                for node in statement.named_children[:1]:
                    if node.type == "assignment":
                        self._assign(node.named_children[0])


def _carries(parent: Node, child: Node) -> bool:
    """Whether an expression's value may be that of its child, hold it, or be a part of it."""
    kind = parent.type
    if kind == "conditional_expression":
        return child != parts(parent)[1]
    if kind == "binary_operator":
        return any(node.type in ("+", "|") for node in parent.children)
    if kind in _CARRIED_FIELD:
        return child == parent.child_by_field_name(_CARRIED_FIELD[kind])
    return kind in _CARRIERS


def _declared_by(node: Node) -> list[Node]:
    declaration = node.child_by_field_name("left") or node.child_by_field_name("parameters")
    return targets(declaration) if declaration else []
