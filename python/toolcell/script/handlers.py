"""Finds the code whose errors a script may catch. Any doubt counts as caught."""

from collections import defaultdict
from functools import cached_property

from tree_sitter import Node

from toolcell.script.names import DEFINED, NameAnalysis
from toolcell.script.syntax import inside, parts, text_of

_CATCH_ALL = frozenset({"BaseException", "Exception"})
_OWN_MANAGERS = frozenset({"__aexit__", "__exit__", "asynccontextmanager", "contextmanager"})
# With one of these, an error can be kept from the script by something other than a handler.
_SWALLOWING = frozenset(
    {"TaskGroup", "create_task", "ensure_future", "getattr", "hasattr", "return_exceptions", "wait"}
)
_RUN_AT_ONCE = frozenset(
    {
        *("all", "any", "dict", "frozenset", "list", "max", "min", "next", "set", "sorted", "sum"),
        *("tuple", "asyncio.run", "collections.Counter", "functools.reduce", "statistics.mean"),
    }
)
_RUN_LATER = frozenset({"asyncio.gather", "enumerate", "filter", "map", "zip"})
_HOLDERS = frozenset(
    {
        *("argument_list", "expression_list", "generator_expression", "keyword_argument", "list"),
        *("list_comprehension", "list_splat", "parenthesized_expression", "tuple"),
    }
)
_MAX_CLIMB = 50


def caught_types(clause: Node) -> list[Node]:
    """The expressions that an `except` clause names, outside its tuple and its `as`."""
    values = clause.children_by_field_name("value")
    if len(values) == 1 and values[0].type == "as_pattern":
        values = values[0].named_children[:1]
    if len(values) == 1 and values[0].type in ("parenthesized_expression", "tuple"):
        return parts(values[0])
    return values


class HandledCode:
    """Where one of `errors` may be caught: in a handler's block, and in what that block runs."""

    def __init__(self, analysis: NameAnalysis, words: frozenset[str], *errors: str) -> None:
        self._analysis, self._words = analysis, words
        self._index, self._data = analysis.index, analysis.data
        self._errors = _CATCH_ALL.union(errors)

    def __contains__(self, node: Node) -> bool:
        return bool(self._covered[node.end_byte - 1])

    def catches(self, clause: Node) -> bool:
        types = caught_types(clause)
        return not types or any(map(self._may_match, types))

    def _may_match(self, kind: Node) -> bool:
        if meaning := self._analysis.meaning(kind):
            return "(" in meaning or meaning.rpartition(".")[2] in self._errors
        return self._analysis.bindings.get(text_of(kind, self._data)) != {DEFINED}

    def _blocks(self) -> list[Node]:
        nodes, parents = self._index.nodes, self._index.parents
        statements = [parents[node.id] for node in nodes["except_clause"] if self.catches(node)]
        if not self._words.isdisjoint(_OWN_MANAGERS):
            statements += nodes["with_statement"]
        elif "suppress" in self._words:
            suppressing = [
                call
                for call in self._analysis.calls
                if self._analysis.meaning(call.named_children[0]) == "contextlib.suppress"
                if any(map(self._may_match, parts(call.named_children[-1])))
            ]
            statements += nodes["with_statement"] if suppressing else ()
        exits = self._index.of_type("break_statement", "continue_statement", "return_statement")
        statements += [parents[node.id] for node in nodes["finally_clause"] if inside(exits, node)]
        return [body for node in statements if (body := node.child_by_field_name("body"))]

    @cached_property
    def _covered(self) -> bytearray:
        """A flag for each byte of the source."""
        covered = bytearray(len(self._data))
        waiting = self._blocks()
        if not waiting and self._words.isdisjoint(_SWALLOWING):
            return covered
        named, escaped = self._deferred_code()
        waiting += escaped
        while waiting:
            node = waiting.pop()
            start, end = node.start_byte, node.end_byte
            if covered.find(0, start, end) >= 0:
                covered[start:end] = b"\1" * (end - start)
                for name in inside(self._index.nodes["identifier"], node):
                    waiting += named.pop(text_of(name, self._data), ())
        return covered

    def _deferred_code(self) -> tuple[dict[str, list[Node]], list[Node]]:
        """Code that runs away from where it is written: by its name, and that with no name."""
        index, data = self._index, self._data
        named: defaultdict[str, list[Node]] = defaultdict(list)
        escaped, coroutines, generators = [], set(), set()
        for node in index.nodes["function_definition"]:
            name = text_of(node.named_children[0], data)
            named[name].append(node)
            if name.startswith("__") or index.parents[node.id].type == "decorated_definition":
                escaped.append(node)
            if inside(index.nodes["yield"], node):
                generators.add(name)
            elif node.children[0].type == "async":
                coroutines.add(name)
        uses = defaultdict(list)
        for node in index.nodes["identifier"]:
            uses[text_of(node, data)].append(node)
        values = [*index.nodes["lambda"], *index.nodes["generator_expression"]]
        values += [use for name in named for use in uses.pop(name)]
        while values:
            node = values.pop()
            name = text_of(node, data) if node.type == "identifier" else ""
            iterates = name in generators or node.type == "generator_expression"
            holder = self._holder(node, is_lazy=iterates or name in coroutines, iterates=iterates)
            if holder == "":
                escaped.append(node)
            elif holder:
                named[holder].append(node)
                values += uses.pop(holder, ())
        return named, escaped

    def _holder(self, node: Node, *, is_lazy: bool, iterates: bool) -> str | None:
        """The variable that takes this code. None if it runs in place, and "" if unknown."""
        parents = self._index.parents
        parent = parents[node.id]
        if parent.type == "function_definition" or node == parent.child_by_field_name("left"):
            return None
        if parent.type == "attribute" and node.type == "identifier":
            node, parent = parent, parents[parent.id]
        if parent.type == "call" and node == parent.child_by_field_name("function"):
            if not is_lazy:
                return None
            node = parent
        for _ in range(_MAX_CLIMB):
            node = parents[node.id]
            is_loop = node.type in ("for_in_clause", "for_statement")
            if node.type in ("await", "expression_statement") or (is_loop and iterates):
                return None
            if is_loop or node.type == "assignment":
                return self._variable(node.named_children[0])
            if node.type == "call":
                callee = node.named_children[0]
                meaning = self._analysis.meaning(callee)
                method = callee.child_by_field_name("attribute")
                action = method and text_of(method, self._data)
                if meaning in _RUN_AT_ONCE or action in ("join", "sort"):
                    return None
                if action in ("append", "extend"):
                    return self._variable(callee.named_children[0])
                keeps = self._data.find(b"return_exceptions", node.start_byte, node.end_byte) >= 0
                if meaning not in _RUN_LATER or keeps:
                    break
            elif node.type not in _HOLDERS:
                break
        return ""

    def _variable(self, target: Node) -> str:
        return text_of(target, self._data) if target.type == "identifier" else ""
