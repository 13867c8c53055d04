"""Monty runs a generator expression to its end at once, and its builtins cannot wait for the host.

Where the source shows how far a sequence is read, it is rewritten to stop there.
"""

from collections import defaultdict
from functools import cached_property

from tree_sitter import Node

from toolcell.engines.monty.gaps import types_with
from toolcell.engines.monty.library import is_ours
from toolcell.engines.monty.source import MontySource, Unsupported, arguments, field
from toolcell.script.syntax import inside, line_of, parts, plain_string

_READ_ALL = frozenset(
    {
        *("bytes", "dict", "frozenset", "list", "max", "min", "set", "sorted", "sum", "tuple"),
        *("asyncio.as_completed", "asyncio.wait", "collections.Counter", "collections.deque"),
        *("functools.reduce", "heapq.nlargest", "heapq.nsmallest", "math.fsum", "math.prod"),
        "_tc_await",
    }
)
_METHODS_READ_ALL = frozenset(
    {"difference", "extend", "fromkeys", "intersection", "join", "union", "update", "writerows"}
)
_PASS_ON = frozenset({"enumerate", "filter", "map"})
_DECISIVE = {"any": True, "all": False, "next": None}
_LAZY = frozenset({"map", "paginate"})
BY_NAME = {"call_tool": "exact", "call_raw": "raw"}
"""The helpers that take a tool's name, and the `via` of their calls."""
_BATCH_HOOKS = {"_tc_peek": "peek_batch", "_tc_take": "take_batch", "_tc_len": "whole_length"}
_CLOCK = frozenset({"now", "today", "utcnow", "time", "uuid4"})


def is_read_whole(source: MontySource, node: Node) -> bool:
    """Whether whatever takes this iterable is sure to read all of it."""
    for _ in range(8):
        parent, consumer = source.parent(node), source.consumer(node)
        if consumer:
            callee = source.callee(consumer)
            path = source.path(callee)
            if path in _PASS_ON:
                node = consumer
                continue
            if path in _READ_ALL or path.startswith("statistics."):
                return True
            is_method = callee.type == "attribute"
            return is_method and source.text(field(callee, "attribute")) in _METHODS_READ_ALL
        if parent.type == "parenthesized_expression":
            node = parent
        elif parent.type == "for_in_clause":
            node = source.parent(parent)
            if node.type != "generator_expression":
                return True
        elif parent.type == "assignment":
            return field(parent, "left").type in ("pattern_list", "tuple_pattern", "list_pattern")
        else:
            return parent.type == "list_splat" or source.start(node) > node.start_byte
    return False


def is_stepped(source: MontySource, node: Node) -> bool:
    """Whether Python code takes this iterable's items one by one, and so can wait for each."""
    for _ in range(8):
        consumer = source.consumer(node)
        if consumer is None:
            return source.parent(node).type in ("for_statement", "for_in_clause")
        path = source.path(source.callee(consumer))
        if path == "zip" and is_read_whole(source, consumer):
            return True
        if path not in ("enumerate", "map", "zip"):
            return path in ("all", "any", "next", "itertools.islice")
        node = consumer
    return False


class _Writes:
    """Which calls may end in a write, judged by name. A doubt counts as a write."""

    def __init__(self, source: MontySource, writes: frozenset[str], escapes: bool) -> None:
        self.source = source
        self.escapes = escapes
        self.exact = writes
        self.known = {name.rpartition(".")[2] for name in writes}
        self.known |= {name for name, path in source.imported.items() if self._is_write(path)}
        passed = any(
            source.call_of(node) is None
            for name in source.given
            for node in source.reads.get(name, ())
        )
        self.possible = bool(writes or escapes or passed or BY_NAME.keys() & source.script.words)

    def _is_write(self, path: str) -> bool:
        return path.rpartition(".")[2] in self.known

    def _name(self, call: Node) -> str | None:
        callee = self.source.callee(call)
        if callee.type == "attribute":
            return self.source.text(field(callee, "attribute"))
        return self.source.text(callee) if callee.type == "identifier" else None

    def is_direct(self, call: Node) -> bool:
        name = self._name(call)
        if name in BY_NAME and (given := arguments(call)):
            return plain_string(given[0], self.source.data) in self.exact
        return name in self.known

    def _is_unknown(self, call: Node) -> bool:
        source, name = self.source, self._name(call)
        if name is None:
            return not source.is_hook(source.callee(call), "_tc_later")
        if name in BY_NAME:
            return not (given := arguments(call)) or plain_string(given[0], source.data) is None
        if name in source.skills:
            return bool(self.exact)
        if name == "map":
            return any(self._is_write(source.text(given)) for given in arguments(call)[:1])
        callee = source.callee(call)
        if callee.type == "identifier":
            return name in source.variables or (is_ours(source, callee) and name in source.imported)
        # A server under another name, as in `shop = mcp.shop`.
        owner = field(callee, "object")
        if not self.escapes or owner.type != "identifier" or name in source.functions:
            return False
        if source.text(owner) in source.variables:
            return not types_with(name)
        return source.path(owner).startswith("mcp.")

    @cached_property
    def calls(self) -> list[Node]:
        """In source order."""
        source = self.source
        everything = source.nodes["call"] if self.possible else []
        by_name = defaultdict(list)
        for call in everything:
            by_name[self._name(call)].append(call)
        todo = [call for call in everything if self.is_direct(call) or self._is_unknown(call)]
        found = set(todo)
        while todo:
            scope = source.scope(todo.pop())
            if scope is None:
                continue
            name = scope.child_by_field_name("name")
            callers = by_name.pop(source.text(name), []) if name else []
            found.update(callers)
            todo += [*callers, scope]
        return [call for call in everything if call in found]


def rewrite_generators(source: MontySource, written: frozenset[str], *, escapes: bool) -> None:
    if not source.nodes["generator_expression"]:
        return
    writes = _Writes(source, written, escapes)
    for node in source.nodes["generator_expression"]:
        if is_read_whole(source, node):
            continue
        consumer = source.consumer(node)
        builtin = source.path(source.callee(consumer)) if consumer else ""
        stops = consumer is not None and builtin in _DECISIVE and arguments(consumer)[0] == node
        scope = source.scope(node)
        # The rewriting adds an outer loop, and inner ones cannot see the names of a class body.
        stops = stops and not (scope and scope.type == "class_definition")
        risky = inside(writes.calls, node)
        if any(writes.is_direct(call) for call in risky) or (risky and not stops):
            raise Unsupported(
                "a call that may write inside a generator expression, as it would make them all",
                line_of(node),
                "Use a for loop",
            )
        once = source.shim("iterators", "once")
        if stops:
            _stop_early(source, node, _DECISIVE[builtin])
        else:
            source.warn_of_difference(node, "a generator expression runs to its end at once")
        source.replace(node.children[0], f"({once}([")
        source.replace(node.children[-1], "]))")


def _stop_early(source: MontySource, node: Node, decisive: bool | None) -> None:
    scan = f"_tc_scan{node.start_byte}"
    clause = f" for {scan} in [{source.shim('iterators', 'Scan')}({decisive})] "
    source.wrap(field(node, "body"), f"{scan}.put((", f")){clause}")
    for part in parts(node):
        if part.type == "for_in_clause":
            source.wrap(field(part, "right"), f" {scan}.over(")


def rewrite_iterators(source: MontySource, *, uses_host: bool) -> None:
    waits = uses_host or not source.script.words.isdisjoint(_CLOCK)
    stepping = _step_in_python(source) if waits and source.script.words & _LAZY else set()
    _adapt_next(source, stepping)
    for hook in sorted(source.reads.keys() & _BATCH_HOOKS):
        source.header.append((f"{hook} = {source.shim('pages', _BATCH_HOOKS[hook])}", None))
        source.header.append((f"{source.shim('pages', 'lists')}.tracked = True", None))
    if not waits:
        return
    for call in source.calls_to("map"):
        if is_stepped(source, call) or is_read_whole(source, call):
            shim = "Map" if is_stepped(source, call) else "map_now"
            source.replace(source.callee(call), source.shim("iterators", shim))
    for call in source.calls_to("filter"):
        if is_read_whole(source, call):
            source.replace(source.callee(call), source.shim("iterators", "filter_now"))
    if "islice" in source.script.words:
        for call in source.nodes["call"]:
            if source.path(source.callee(call)) == "itertools.islice":
                source.replace(source.callee(call), source.shim("iterators", "islice"))
    for builtin in ("sorted", "min", "max"):
        for call in source.calls_to(builtin):
            if any(_may_wait(source, given) for given in arguments(call)):
                source.wrap(source.callee(call), f"{source.shim('iterators', 'keyed')}(")


def _step_in_python(source: MontySource) -> set[Node]:
    """Replace the builtins that `is_stepped` looks through or ends at. Returns their calls."""
    shims = {call: "Enumerate" for call in source.calls_to("enumerate") if is_stepped(source, call)}
    for builtin in ("all", "any", "zip"):
        for call in source.calls_to(builtin):
            if all(given.type != "call" for given in arguments(call)):
                continue
            if builtin != "zip":
                shims[call] = f"{builtin}_of"
            elif is_stepped(source, call):
                shims[call] = "Zip"
            elif is_read_whole(source, call):
                shims[call] = "zip_now"
    for call, shim in shims.items():
        source.replace(source.callee(call), source.shim("iterators", shim))
    return set(shims)


def _adapt_next(source: MontySource, iterators: set[Node]) -> None:
    """`next` refuses the lists that Monty gives for `zip` and the like, and for `paginate`."""
    if not (nexts := source.calls_to("next")):
        return
    for builtin in ("enumerate", "reversed", "zip"):
        for call in source.calls_to(builtin):
            if call not in iterators and not is_read_whole(source, call):
                source.wrap(call, f"{source.shim('iterators', 'once')}(")
    if "paginate" in source.script.words:
        stored = [
            call
            for call in nexts
            if any(given.type != "generator_expression" for given in arguments(call)[:1])
        ]
        for call in stored:
            source.replace(source.callee(call), source.shim("pages", "take"))
        if stored:
            source.header.append((f"{source.shim('pages', 'lists')}.tracked = True", None))


def _may_wait(source: MontySource, argument: Node) -> bool:
    if argument.type != "keyword_argument" or source.text(field(argument, "name")) != "key":
        return False
    key = field(argument, "value")
    return key.type != "lambda" or bool(inside(source.nodes["call"], key))
