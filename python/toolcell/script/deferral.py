"""Finds the calls that can start without blocking: those whose result is only ever awaited.

Blocking is always correct, so any use of a result that is not listed here keeps its call blocking.
"""

from bisect import bisect_left
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from tree_sitter import Node

from toolcell.script.functions import is_parameter, receiver, returner
from toolcell.script.names import BUILTINS, DEFINED, NameAnalysis, find_imports
from toolcell.script.syntax import NOT_PRIMARY, parts, text_of

MAX_STEPS = 50_000
"""Analysis budget. Calls not analysed within it run one at a time."""
_MAX_RETURNS = 6


class Holder(Enum):
    """How an expression holds results that have not arrived."""

    ONE = auto()
    LIST = auto()
    DICT = auto()
    ITEMS = auto()


class Use(Enum):
    AWAITED = auto()
    UNSEEN = auto()
    READ = auto()


class Variable(NamedTuple):
    """Results go into the variable at `name`, or (`mutates`) into the object that it holds."""

    name: Node
    shape: Holder
    mutates: bool = False


class Returned(Struct, frozen=True):
    """Results leave their function by this `return`."""

    statement: Node
    shape: Holder


_Next = Use | Returned | list[Variable] | tuple[Node, Holder]

_WAITERS = {
    "asyncio.gather": Holder.ONE,
    "asyncio.create_task": Holder.ONE,
    "asyncio.ensure_future": Holder.ONE,
    "asyncio.shield": Holder.ONE,
    "asyncio.wait_for": Holder.ONE,
    "asyncio.TaskGroup().create_task": Holder.ONE,
    "asyncio.wait": Holder.LIST,
    "asyncio.as_completed": Holder.LIST,
}
_ADDS = {"add": Holder.ONE, "append": Holder.ONE, "extend": Holder.LIST}
_WAITED_KEYWORDS = frozenset({"arg", "coro", "coro_or_future", "fs", "fut"})
_NAMESPACES = frozenset({"actions", "mcp", "skills", "toolcell"})
_REFLECTING_BUILTINS = ("eval", "exec", "globals", "locals", "vars")
_REFLECTING_ATTRIBUTES = frozenset({"f_locals", "f_globals", "__globals__"})
_SEQUENCES = frozenset({"expression_list", "list", "set", "tuple"})
_COMPREHENSIONS = frozenset({"generator_expression", "list_comprehension", "set_comprehension"})
_FRESH = frozenset({"dictionary", "dictionary_comprehension", *_SEQUENCES, *_COMPREHENSIONS})
_TESTS = frozenset({"elif_clause", "if_clause", "if_statement", "not_operator", "while_statement"})
_UNPACKING = frozenset({"list_pattern", "pattern_list", "tuple_pattern"})


class AwaitAnalysis:
    """Follows each call's result up the tree and through variables, to where it is used."""

    def __init__(self, analysis: NameAnalysis) -> None:
        index = analysis.index
        self._analysis, self._data = analysis, analysis.data
        self._parents, self._scopes = index.parents, index.scopes
        self._steps = MAX_STEPS
        self._is_only_awaited: dict[Variable, bool] = {}
        self._uses: dict[str, list[Node]] = {}
        self._definitions: dict[str, list[Node]] = {}
        for node in index.nodes["identifier"]:
            if node != _label(self._parents[node.id]):
                self._uses.setdefault(text_of(node, self._data), []).append(node)
        for node in index.of_type("class_definition", "function_definition"):
            self._definitions.setdefault(text_of(node.named_children[0], self._data), []).append(
                node
            )
        self._reflects = self._reads_variables_by_name()

    def _reads_variables_by_name(self) -> bool:
        """Whether the script can read a variable without spelling it, as `globals()` does."""
        analysis = self._analysis
        for name in _REFLECTING_BUILTINS:
            origins = analysis.bindings.get(name)
            for use in self._uses.get(name, ()) if origins != {DEFINED} else ():
                call = self._parents[use.id]
                if call.type == "call" and call.named_children[0] == use:
                    if name != "vars" or not parts(call.named_children[-1]):
                        return True
                elif not origins:
                    return True
        for node in analysis.index.nodes["attribute"]:
            if text_of(node.named_children[-1], self._data) in _REFLECTING_ATTRIBUTES:
                return True
            if analysis.meaning(node) == "sys.modules":
                return True
        return any(item.module in ("__main__", "builtins") for item in find_imports(analysis))

    def deferred(self) -> list[Node]:
        """The calls that may be of a tool, and whose result nothing reads before it is awaited."""
        return [call for call in self._analysis.calls if self._may_defer(call)]

    def _may_defer(self, call: Node) -> bool:
        return self._may_be_tool(call.named_children[0]) and self._is_awaited(call, Holder.ONE)

    def _is_awaited(self, call: Node, shape: Holder, returns: int = 0) -> bool:
        if NOT_PRIMARY.match(self._data, call.start_byte):
            return False
        end = self._follow(call, shape)
        if isinstance(end, Returned):
            sites = self._call_sites(end.statement) if returns < _MAX_RETURNS else []
            return bool(sites) and all(self._is_awaited(s, end.shape, returns + 1) for s in sites)
        if isinstance(end, Use):
            return end is Use.AWAITED
        for variable in end:
            if variable not in self._is_only_awaited:
                self._is_only_awaited[variable] = not self._reflects and self._only_awaited(
                    variable
                )
        return all(self._is_only_awaited[variable] for variable in end)

    def _function(self, name: Node) -> Node | None:
        """The one undecorated `def` that a name can mean."""
        if name.type != "identifier" or self._reflects or self._analysis.starred - {"asyncio"}:
            return None
        text = text_of(name, self._data)
        if self._analysis.bindings.get(text) != {DEFINED}:
            return None
        found = self._definitions.get(text, [])
        if len(found) != 1 or found[0].type != "function_definition":
            return None
        scope = self._scopes[found[0].id]
        is_visible = scope.start_byte <= name.start_byte < scope.end_byte
        is_decorated = self._parents[found[0].id].type == "decorated_definition"
        is_method = scope.type == "class_definition"
        return found[0] if is_visible and not is_decorated and not is_method else None

    def _call_sites(self, statement: Node) -> list[Node]:
        """Every call that a `return` gives its value to, or none if there may be others."""
        function = returner(statement, self._parents, self._data)
        if function is None:
            return []
        name = function.named_children[0]
        uses = self._uses[text_of(name, self._data)]
        self._steps -= len(uses) + (function.end_byte - function.start_byte) // 1000
        sites = []
        for use in uses:
            if use != name:
                call = self._parents[use.id]
                if call.type != "call" or self._function(use) != function:
                    return []
                sites.append(call)
        # One that only calls itself, as a skill may, has its first caller elsewhere.
        inside = range(function.start_byte, function.end_byte)
        return [] if all(site.start_byte in inside for site in sites) else sites

    def _may_be_tool(self, callee: Node) -> bool:
        """Methods are left alone, because Monty cannot pass every one of them as a value."""
        meaning = self._analysis.meaning(callee) or ""
        if callee.type == "attribute":
            return meaning.partition(".")[0] in _NAMESPACES and "(" not in meaning
        if callee.type != "identifier":
            return True
        if meaning in BUILTINS or self._waiter(callee):
            return False
        return self._analysis.bindings.get(text_of(callee, self._data)) != {DEFINED}

    def _waiter(self, callee: Node) -> str | None:
        name = self._analysis.meaning(callee)
        if name not in _WAITERS and self._analysis.starred == {"asyncio"}:
            name = f"asyncio.{name}"
        return name if name in _WAITERS else None

    def _only_awaited(self, first: Variable) -> bool:
        """Whether this variable, and each that it flows into, is awaited later and never read."""
        awaited = False
        waiting, seen = [first], {first}
        while waiting:
            variable = waiting.pop()
            uses = self._uses_of(variable)
            if uses is None:
                return False
            for use in uses:
                is_unseen = self._is_target(use) or self._is_deleted(use)
                end = Use.UNSEEN if is_unseen else self._follow(use, variable.shape)
                # What runs between the call and its `return` may count on the call's success.
                if end is Use.READ or isinstance(end, Returned):
                    return False
                if end is Use.AWAITED:
                    awaited |= variable != first or use.start_byte > first.name.start_byte
                elif isinstance(end, list):
                    waiting += [other for other in end if other not in seen]
                    seen.update(end)
        return awaited

    def _uses_of(self, variable: Variable) -> list[Node] | None:
        """Each use in the variable's scope and those within. None if there may be others."""
        scope = self._scopes[variable.name.id]
        if scope.type == "class_definition" or self._steps < 0:
            return None
        every = self._uses[text_of(variable.name, self._data)]
        start, at, end = (
            bisect_left(every, offset, key=lambda node: node.start_byte)
            for offset in (scope.start_byte, variable.name.start_byte, scope.end_byte)
        )
        self._steps -= end - start
        uses = every[start:end]
        if variable.mutates:
            # An object that came from elsewhere can be read under another name.
            targets = [use for use in uses if self._is_target(use)]
            if not any(self._scopes[target.id] == scope for target in targets):
                return None
            return uses if all(map(self._is_fresh, targets)) else None
        if self._parents[variable.name.id].type == "for_in_clause":
            return uses
        return None if self._is_replaced(every[at + 1 : min(at + 3, end)]) else uses

    def _is_target(self, name: Node) -> bool:
        parent = self._parents[name.id]
        if parent.type in ("assignment", "for_in_clause", "for_statement"):
            return parent.child_by_field_name("left") == name
        return parent.type in _UNPACKING or is_parameter(name, self._parents)

    def _is_deleted(self, name: Node) -> bool:
        if (parent := self._parents[name.id]).type == "expression_list":
            parent = self._parents[parent.id]
        return parent.type == "delete_statement"

    def _is_replaced(self, later: list[Node]) -> bool:
        """Whether the next use assigns a value that does not build on the present one."""
        if not later or not self._is_target(later[0]):
            return False
        statement = self._parents[later[0].id]
        builds_on = len(later) > 1 and later[1].start_byte < statement.end_byte
        return not (builds_on and statement.type == "assignment")

    def _is_fresh(self, target: Node) -> bool:
        assignment = self._parents[target.id]
        value = assignment.child_by_field_name("right")
        if assignment.type != "assignment" or value is None:
            return False
        if self._parents[assignment.id].type == "assignment":
            return False
        if value.type == "call":
            return self._analysis.meaning(value.named_children[0]) in ("dict", "list", "set")
        return value.type in _FRESH

    def _follow(self, node: Node, shape: Holder) -> Use | Returned | list[Variable]:
        while self._steps > 0:
            self._steps -= 1
            step = self._step(node, shape)
            if not isinstance(step, tuple):
                return step
            node, shape = step
        return Use.READ

    def _step(self, node: Node, shape: Holder) -> _Next:
        """What the expression or statement around `node` does with it."""
        parent = self._parents[node.id]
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
        if shape is not Holder.ONE:
            return self._container_step(node, parent, shape)
        if kind == "await":
            return Use.AWAITED
        if kind in _SEQUENCES or kind in _COMPREHENSIONS:
            return parent, Holder.LIST
        if kind == "pair" and parent.child_by_field_name("value") == node:
            return self._parents[parent.id], Holder.DICT
        return Use.READ

    def _container_step(self, node: Node, parent: Node, shape: Holder) -> _Next:
        kind = parent.type
        above = self._parents.get(parent.id, parent)
        if kind in _TESTS or kind == "conditional_expression":
            return Use.UNSEEN
        if kind == "boolean_operator":
            return parent, shape
        if kind in ("for_in_clause", "for_statement"):
            return self._iterated(parent, shape)
        if kind == "attribute" and above.type == "call":
            method = text_of(parent.named_children[-1], self._data)
            if method in _ADDS or method in ("clear", "keys"):
                return Use.UNSEEN
            if shape is Holder.DICT and method in ("items", "values"):
                return above, Holder.ITEMS if method == "items" else Holder.LIST
        if kind == "subscript" and parent.child_by_field_name("value") == node:
            if above.type == "assignment" and above.child_by_field_name("left") == parent:
                return Use.UNSEEN
            if shape is not Holder.ITEMS:
                return parent, shape if parts(parent)[-1].type == "slice" else Holder.ONE
        if shape is not Holder.LIST:
            return Use.READ
        if kind == "list_splat":
            if above.type in _SEQUENCES:
                return above, shape
            if above.type == "argument_list":
                callee = self._parents[above.id].named_children[0]
                if function := self._function(callee):
                    return self._received(function, above, parent, Holder.ONE)
                return Use.AWAITED if self._waiter(callee) == "asyncio.gather" else Use.READ
        operator = parent.child_by_field_name("operator")
        if operator and operator.type == "+" and kind == "binary_operator":
            return parent, shape
        if operator and operator.type == "+=":
            target = parent.named_children[0]
            return Use.UNSEEN if target == node else _into(target, shape, mutates=True)
        return Use.READ

    def _passed(self, node: Node, shape: Holder) -> _Next:
        holder = self._parents[node.id]
        keyword = None
        if holder.type == "keyword_argument":
            keyword = text_of(holder.named_children[0], self._data)
            holder = self._parents[holder.id]
        call = holder if holder.type == "call" else self._parents[holder.id]
        if call.type != "call":
            return Use.READ
        callee = call.named_children[0]
        if function := self._function(callee):
            return self._received(
                function, holder, self._parents[node.id] if keyword else node, shape
            )
        waiter = self._waiter(callee)
        if waiter == "asyncio.gather":
            return Use.AWAITED if shape is Holder.ONE and not keyword else Use.READ
        if keyword:
            waited = waiter and keyword in _WAITED_KEYWORDS and _WAITERS[waiter] is shape
            return Use.AWAITED if waited else Use.READ
        if waiter:
            self._steps -= holder.named_child_count
            waited = _WAITERS[waiter] is shape and (holder == call or parts(holder)[0] == node)
            return Use.AWAITED if waited else Use.READ
        name = self._analysis.meaning(callee)
        if shape is not Holder.ONE and name in ("bool", "len"):
            return Use.UNSEEN
        if shape is Holder.DICT and name in ("enumerate", "list", "sorted", "tuple", "zip"):
            return Use.UNSEEN
        if shape is Holder.LIST and name in ("list", "tuple"):
            return call, shape
        path = self._analysis.path(callee) or []
        if len(path) == 2 and _ADDS.get(path[1]) is shape:
            return _into(callee.named_children[0], Holder.LIST, mutates=True)
        return Use.READ

    def _received(self, function: Node, arguments: Node, argument: Node, shape: Holder) -> _Next:
        declared = function.child_by_field_name("parameters")
        self._steps -= arguments.named_child_count + (declared.named_child_count if declared else 0)
        parameter = receiver(function, arguments, argument, self._data)
        if parameter is None:
            return Use.READ
        if parameter.type == "list_splat_pattern" and shape is Holder.ONE:
            return _into(parameter.named_children[0], Holder.LIST)
        return _into(parameter, shape)

    def _assigned(self, assignment: Node, shape: Holder) -> _Next:
        if self._parents[assignment.id].type != "expression_statement":
            return Use.READ
        target = assignment.named_children[0]
        if target.type == "subscript" and shape is Holder.ONE:
            # A list with results put in by index would pass for a dict, whose keys are harmless.
            holder = target.named_children[0]
            return _into(holder, Holder.DICT, mutates=True) if self._is_dict(holder) else Use.READ
        if target.type in _UNPACKING and shape is Holder.LIST:
            names = parts(target)
            self._steps -= len(names)
            if names and all(name.type == "identifier" for name in names):
                return [Variable(name, Holder.ONE) for name in names]
        return _into(target, shape)

    def _is_dict(self, name: Node) -> bool:
        if name.type != "identifier":
            return False
        uses = self._uses[text_of(name, self._data)]
        self._steps -= len(uses)
        values = [
            self._parents[use.id].child_by_field_name("right")
            for use in uses
            if self._is_target(use)
        ]
        return all(
            value is not None and self._data.startswith((b"{", b"dict("), value.start_byte)
            for value in values
        )

    def _iterated(self, loop: Node, shape: Holder) -> _Next:
        target = loop.child_by_field_name("left")
        if shape is Holder.DICT:
            return Use.UNSEEN
        if target and shape is Holder.LIST:
            return _into(target, Holder.ONE)
        if target and target.type in _UNPACKING and len(names := parts(target)) == 2:
            return _into(names[1], Holder.ONE)
        return Use.READ


def _into(target: Node, shape: Holder, *, mutates: bool = False) -> _Next:
    return [Variable(target, shape, mutates)] if target.type == "identifier" else Use.READ


def _label(node: Node) -> Node | None:
    """The child that is spelled like a variable but is none: `x.label`, or `label=x` in a call."""
    if node.type == "attribute":
        return node.named_children[-1]
    return node.named_children[0] if node.type == "keyword_argument" else None
