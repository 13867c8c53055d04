"""Finds the calls that can start without blocking: those whose result is only ever awaited.

Blocking is always correct, so any use of a result that is not listed here keeps its call blocking.
"""

from bisect import bisect_left
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from tree_sitter import Node

from toolcell.script.functions import is_parameter, receiver, returner
from toolcell.script.outline import BUILTINS, DEFINED, Outline
from toolcell.script.syntax import NOT_PRIMARY, parts, text_of

MAX_STEPS = 50_000
"""Of following results. The calls that are left after that block."""
_MAX_RETURNS = 6


class Shape(Enum):
    """How an expression holds results that have not arrived."""

    ONE = auto()
    LIST = auto()
    DICT = auto()
    ITEMS = auto()


class End(Enum):
    AWAITED = auto()
    UNSEEN = auto()
    READ = auto()


class Store(NamedTuple):
    """Results go into the variable at `name`, or (`mutates`) into the object that it holds."""

    name: Node
    shape: Shape
    mutates: bool = False


class Returned(Struct, frozen=True):
    """Results leave their function by this `return`."""

    statement: Node
    shape: Shape


Step = End | Returned | list[Store] | tuple[Node, Shape]

_WAITERS = {
    "asyncio.gather": Shape.ONE,
    "asyncio.create_task": Shape.ONE,
    "asyncio.ensure_future": Shape.ONE,
    "asyncio.shield": Shape.ONE,
    "asyncio.wait_for": Shape.ONE,
    "asyncio.TaskGroup().create_task": Shape.ONE,
    "asyncio.wait": Shape.LIST,
    "asyncio.as_completed": Shape.LIST,
}
_ADDS = {"add": Shape.ONE, "append": Shape.ONE, "extend": Shape.LIST}
_WAITED_KEYWORDS = frozenset({"arg", "coro", "coro_or_future", "fs", "fut"})
_NAMESPACES = frozenset({"actions", "mcp", "skills", "toolcell"})
_REFLECTION = frozenset({"eval", "exec", "globals", "locals", "vars", "f_locals", "__main__"})
_SEQUENCES = frozenset({"expression_list", "list", "set", "tuple"})
_COMPREHENSIONS = frozenset({"generator_expression", "list_comprehension", "set_comprehension"})
_FRESH = frozenset({"dictionary", "dictionary_comprehension", *_SEQUENCES, *_COMPREHENSIONS})
_TESTS = frozenset({"elif_clause", "if_clause", "if_statement", "not_operator", "while_statement"})
_UNPACKING = frozenset({"list_pattern", "pattern_list", "tuple_pattern"})
_SCOPES = frozenset({"class_definition", "function_definition"})


class Flow:
    """The tree, indexed for following a value upward and through variables."""

    def __init__(self, root: Node, outline: Outline, words: frozenset[str]) -> None:
        self.awaits: list[Node] = []
        self.fields: list[Node] = []
        """The replacement fields of f-strings."""
        # `Node.parent` searches down from the root each time.
        self.parents: dict[int, Node] = {}
        self._outline = outline
        self._data = outline.data
        self._reflects = not words.isdisjoint(_REFLECTION)
        self._steps = MAX_STEPS
        self._scopes: dict[int, Node] = {}
        self._uses: dict[str, list[Node]] = {}
        self._verdicts: dict[Store, bool] = {}
        self._definitions: dict[str, list[Node]] = {}
        stack = [(root, root)]
        while stack:
            node, scope = stack.pop()
            kind = node.type
            if kind == "identifier":
                self._scopes[node.id] = scope
                self._uses.setdefault(text_of(node, self._data), []).append(node)
                continue
            children = node.named_children
            if kind == "await":
                self.awaits.append(node)
            elif kind in ("interpolation", "format_expression"):
                self.fields.append(node)
            elif kind == "attribute":
                children = children[:1]
            elif kind == "keyword_argument":
                children = children[1:]
            elif kind in _SCOPES:
                self._scopes[node.id] = scope
                self._definitions.setdefault(text_of(children[0], self._data), []).append(node)
                scope = node
            for child in reversed(children):
                self.parents[child.id] = node
                stack.append((child, scope))

    def deferred(self) -> list[Node]:
        """The calls that may be of a tool, and whose result nothing reads before it is awaited."""
        return [call for call in self._outline.calls if self._may_defer(call)]

    def _may_defer(self, call: Node) -> bool:
        return self._may_be_tool(call.named_children[0]) and self._is_awaited(call, Shape.ONE)

    def _is_awaited(self, call: Node, shape: Shape, returns: int = 0) -> bool:
        if NOT_PRIMARY.match(self._data, call.start_byte):
            return False
        end = self._follow(call, shape)
        if isinstance(end, Returned):
            sites = self._call_sites(end.statement) if returns < _MAX_RETURNS else []
            return bool(sites) and all(self._is_awaited(s, end.shape, returns + 1) for s in sites)
        if isinstance(end, End):
            return end is End.AWAITED
        for store in end:
            if store not in self._verdicts:
                self._verdicts[store] = not self._reflects and self._only_awaited(store)
        return all(self._verdicts[store] for store in end)

    def _function(self, name: Node) -> Node | None:
        """The one undecorated `def` that a name can mean."""
        if name.type != "identifier" or self._reflects or self._outline.starred - {"asyncio"}:
            return None
        text = text_of(name, self._data)
        if self._outline.bindings.get(text) != {DEFINED}:
            return None
        found = self._definitions.get(text, [])
        if len(found) != 1 or found[0].type != "function_definition":
            return None
        scope = self._scopes[found[0].id]
        is_visible = scope.start_byte <= name.start_byte < scope.end_byte
        is_decorated = self.parents[found[0].id].type == "decorated_definition"
        is_method = scope.type == "class_definition"
        return found[0] if is_visible and not is_decorated and not is_method else None

    def _call_sites(self, statement: Node) -> list[Node]:
        """Every call that a `return` gives its value to, or none if there may be others."""
        function = returner(statement, self.parents, self._data)
        if function is None:
            return []
        name = function.named_children[0]
        uses = self._uses[text_of(name, self._data)]
        self._steps -= len(uses) + (function.end_byte - function.start_byte) // 1000
        sites = []
        for use in uses:
            if use != name:
                call = self.parents[use.id]
                if call.type != "call" or self._function(use) != function:
                    return []
                sites.append(call)
        # One that only calls itself, as a skill may, has its first caller elsewhere.
        inside = range(function.start_byte, function.end_byte)
        return [] if all(site.start_byte in inside for site in sites) else sites

    def _may_be_tool(self, callee: Node) -> bool:
        """Methods are left alone, because Monty cannot pass every one of them as a value."""
        meaning = self._outline.meaning(callee) or ""
        if callee.type == "attribute":
            return meaning.partition(".")[0] in _NAMESPACES and "(" not in meaning
        if callee.type != "identifier":
            return True
        if meaning in BUILTINS or self._waiter(callee):
            return False
        return self._outline.bindings.get(text_of(callee, self._data)) != {DEFINED}

    def _waiter(self, callee: Node) -> str | None:
        name = self._outline.meaning(callee)
        if name not in _WAITERS and self._outline.starred == {"asyncio"}:
            name = f"asyncio.{name}"
        return name if name in _WAITERS else None

    def _only_awaited(self, first: Store) -> bool:
        """Whether this variable, and each that it flows into, is awaited later and never read."""
        awaited = False
        waiting, seen = [first], {first}
        while waiting:
            store = waiting.pop()
            uses = self._uses_of(store)
            if uses is None:
                return False
            for use in uses:
                end = End.UNSEEN if self._is_target(use) else self._follow(use, store.shape)
                # What runs between the call and its `return` may count on the call's success.
                if end is End.READ or isinstance(end, Returned):
                    return False
                if end is End.AWAITED:
                    awaited |= store != first or use.start_byte > first.name.start_byte
                elif isinstance(end, list):
                    waiting += [other for other in end if other not in seen]
                    seen.update(end)
        return awaited

    def _uses_of(self, store: Store) -> list[Node] | None:
        """Each use in the variable's scope and those within. None if there may be others."""
        scope = self._scopes[store.name.id]
        if scope.type == "class_definition" or self._steps < 0:
            return None
        every = self._uses[text_of(store.name, self._data)]
        start, at, end = (
            bisect_left(every, offset, key=lambda node: node.start_byte)
            for offset in (scope.start_byte, store.name.start_byte, scope.end_byte)
        )
        self._steps -= end - start
        uses = every[start:end]
        if store.mutates:
            # An object that came from elsewhere can be read under another name.
            targets = [use for use in uses if self._is_target(use)]
            if not any(self._scopes[target.id] == scope for target in targets):
                return None
            return uses if all(map(self._is_fresh, targets)) else None
        if self.parents[store.name.id].type == "for_in_clause":
            return uses
        return None if self._is_replaced(every[at + 1 : min(at + 3, end)]) else uses

    def _is_target(self, name: Node) -> bool:
        parent = self.parents[name.id]
        if parent.type in ("assignment", "for_in_clause", "for_statement"):
            return parent.child_by_field_name("left") == name
        return parent.type in _UNPACKING or is_parameter(name, self.parents)

    def _is_replaced(self, later: list[Node]) -> bool:
        """Whether the next use assigns a value that does not build on the present one."""
        if not later or not self._is_target(later[0]):
            return False
        statement = self.parents[later[0].id]
        builds_on = len(later) > 1 and later[1].start_byte < statement.end_byte
        return not (builds_on and statement.type == "assignment")

    def _is_fresh(self, target: Node) -> bool:
        assignment = self.parents[target.id]
        value = assignment.child_by_field_name("right")
        if assignment.type != "assignment" or value is None:
            return False
        if self.parents[assignment.id].type == "assignment":
            return False
        if value.type == "call":
            return self._outline.meaning(value.named_children[0]) in ("dict", "list", "set")
        return value.type in _FRESH

    def _follow(self, node: Node, shape: Shape) -> End | Returned | list[Store]:
        while self._steps > 0:
            self._steps -= 1
            step = self._step(node, shape)
            if not isinstance(step, tuple):
                return step
            node, shape = step
        return End.READ

    def _step(self, node: Node, shape: Shape) -> Step:
        """What the expression or statement around `node` does with it."""
        parent = self.parents[node.id]
        kind = parent.type
        if kind == "parenthesized_expression":
            return parent, shape
        if kind == "conditional_expression" and parts(parent)[1] != node:
            return parent, shape
        if kind in ("argument_list", "keyword_argument") or (
            kind == "call" and parent.child_by_field_name("arguments") == node
        ):
            return self._passed(node, shape)
        if kind == "assignment" and parent.child_by_field_name("right") == node:
            return self._assigned(parent, shape)
        if kind == "return_statement":
            return Returned(parent, shape)
        if shape is not Shape.ONE:
            return self._container_step(node, parent, shape)
        if kind == "await":
            return End.AWAITED
        if kind in _SEQUENCES or kind in _COMPREHENSIONS:
            return parent, Shape.LIST
        if kind == "pair" and parent.child_by_field_name("value") == node:
            return self.parents[parent.id], Shape.DICT
        return End.READ

    def _container_step(self, node: Node, parent: Node, shape: Shape) -> Step:
        kind = parent.type
        above = self.parents.get(parent.id, parent)
        if kind in _TESTS or kind == "conditional_expression":
            return End.UNSEEN
        if kind == "boolean_operator":
            return parent, shape
        if kind in ("for_in_clause", "for_statement"):
            return self._iterated(parent, shape)
        if kind == "attribute" and above.type == "call":
            method = text_of(parent.named_children[-1], self._data)
            if method in _ADDS or method in ("clear", "keys"):
                return End.UNSEEN
            if shape is Shape.DICT and method in ("items", "values"):
                return above, Shape.ITEMS if method == "items" else Shape.LIST
        if kind == "subscript" and parent.child_by_field_name("value") == node:
            if above.type == "assignment" and above.child_by_field_name("left") == parent:
                return End.UNSEEN
            if shape is not Shape.ITEMS:
                return parent, shape if parts(parent)[-1].type == "slice" else Shape.ONE
        if shape is not Shape.LIST:
            return End.READ
        if kind == "list_splat":
            if above.type in _SEQUENCES:
                return above, shape
            if above.type == "argument_list":
                callee = self.parents[above.id].named_children[0]
                if function := self._function(callee):
                    return self._received(function, above, parent, Shape.ONE)
                return End.AWAITED if self._waiter(callee) == "asyncio.gather" else End.READ
        operator = parent.child_by_field_name("operator")
        if operator and operator.type == "+" and kind == "binary_operator":
            return parent, shape
        if operator and operator.type == "+=":
            target = parent.named_children[0]
            return End.UNSEEN if target == node else _into(target, shape, mutates=True)
        return End.READ

    def _passed(self, node: Node, shape: Shape) -> Step:
        holder = self.parents[node.id]
        keyword = None
        if holder.type == "keyword_argument":
            keyword = text_of(holder.named_children[0], self._data)
            holder = self.parents[holder.id]
        call = holder if holder.type == "call" else self.parents[holder.id]
        if call.type != "call":
            return End.READ
        callee = call.named_children[0]
        if function := self._function(callee):
            return self._received(
                function, holder, self.parents[node.id] if keyword else node, shape
            )
        waiter = self._waiter(callee)
        if waiter == "asyncio.gather":
            return End.AWAITED if shape is Shape.ONE and not keyword else End.READ
        if keyword:
            waited = waiter and keyword in _WAITED_KEYWORDS and _WAITERS[waiter] is shape
            return End.AWAITED if waited else End.READ
        if waiter:
            self._steps -= holder.named_child_count
            waited = _WAITERS[waiter] is shape and (holder == call or parts(holder)[0] == node)
            return End.AWAITED if waited else End.READ
        name = self._outline.meaning(callee)
        if shape is not Shape.ONE and name in ("bool", "len"):
            return End.UNSEEN
        if shape is Shape.DICT and name in ("enumerate", "list", "sorted", "tuple", "zip"):
            return End.UNSEEN
        if shape is Shape.LIST and name in ("list", "tuple"):
            return call, shape
        path = self._outline.path(callee) or []
        if len(path) == 2 and _ADDS.get(path[1]) is shape:
            return _into(callee.named_children[0], Shape.LIST, mutates=True)
        return End.READ

    def _received(self, function: Node, arguments: Node, argument: Node, shape: Shape) -> Step:
        declared = function.child_by_field_name("parameters")
        self._steps -= arguments.named_child_count + (declared.named_child_count if declared else 0)
        parameter = receiver(function, arguments, argument, self._data)
        if parameter is None:
            return End.READ
        if parameter.type == "list_splat_pattern" and shape is Shape.ONE:
            return _into(parameter.named_children[0], Shape.LIST)
        return _into(parameter, shape)

    def _assigned(self, assignment: Node, shape: Shape) -> Step:
        if self.parents[assignment.id].type != "expression_statement":
            return End.READ
        target = assignment.named_children[0]
        if target.type == "subscript" and shape is Shape.ONE:
            # A list with results put in by index would pass for a dict, whose keys are harmless.
            holder = target.named_children[0]
            return _into(holder, Shape.DICT, mutates=True) if self._is_dict(holder) else End.READ
        if target.type in _UNPACKING and shape is Shape.LIST:
            names = parts(target)
            self._steps -= len(names)
            if names and all(name.type == "identifier" for name in names):
                return [Store(name, Shape.ONE) for name in names]
        return _into(target, shape)

    def _is_dict(self, name: Node) -> bool:
        if name.type != "identifier":
            return False
        uses = self._uses[text_of(name, self._data)]
        self._steps -= len(uses)
        values = [
            self.parents[use.id].child_by_field_name("right")
            for use in uses
            if self._is_target(use)
        ]
        return all(
            value is not None and self._data.startswith((b"{", b"dict("), value.start_byte)
            for value in values
        )

    def _iterated(self, loop: Node, shape: Shape) -> Step:
        target = loop.child_by_field_name("left")
        if shape is Shape.DICT:
            return End.UNSEEN
        if target and shape is Shape.LIST:
            return _into(target, Shape.ONE)
        if target and target.type in _UNPACKING and len(names := parts(target)) == 2:
            return _into(names[1], Shape.ONE)
        return End.READ


def _into(target: Node, shape: Shape, *, mutates: bool = False) -> Step:
    return [Store(target, shape, mutates)] if target.type == "identifier" else End.READ
