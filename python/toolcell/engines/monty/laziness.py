"""Monty runs a generator expression to its end at once, and its builtins cannot wait for the host.

Where the source shows how far a sequence is read, it is rewritten to stop there.
"""

from collections import defaultdict
from functools import cached_property

from tree_sitter import Node

from toolcell.engines.monty.draft import Draft, Unsupported, arguments, field
from toolcell.engines.monty.gaps import types_with
from toolcell.engines.monty.library import is_ours
from toolcell.script.syntax import line_of, parts, plain_string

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
_CLOCK = frozenset({"now", "today", "utcnow", "time", "uuid4"})


def is_read_whole(draft: Draft, node: Node) -> bool:
    """Whether whatever takes this iterable is sure to read all of it."""
    for _ in range(8):
        parent, taker = draft.parent(node), draft.taker(node)
        if taker:
            callee = draft.callee(taker)
            path = draft.path(callee)
            if path in _PASS_ON:
                node = taker
                continue
            if path in _READ_ALL or path.startswith("statistics."):
                return True
            is_method = callee.type == "attribute"
            return is_method and draft.text(field(callee, "attribute")) in _METHODS_READ_ALL
        if parent.type == "parenthesized_expression":
            node = parent
        elif parent.type == "for_in_clause":
            node = draft.parent(parent)
            if node.type != "generator_expression":
                return True
        elif parent.type == "assignment":
            return field(parent, "left").type in ("pattern_list", "tuple_pattern", "list_pattern")
        else:
            return parent.type == "list_splat" or draft.start(node) > node.start_byte
    return False


def is_stepped(draft: Draft, node: Node) -> bool:
    """Whether Python code takes this iterable's items one by one, and so can wait for each."""
    for _ in range(8):
        taker = draft.taker(node)
        if taker is None:
            return draft.parent(node).type in ("for_statement", "for_in_clause")
        path = draft.path(draft.callee(taker))
        if path == "zip" and is_read_whole(draft, taker):
            return True
        if path not in ("enumerate", "map", "zip"):
            return path in ("all", "any", "next", "itertools.islice")
        node = taker
    return False


class _Writes:
    """Which calls may end in a write, judged by name. A doubt counts as a write."""

    def __init__(self, draft: Draft, writes: frozenset[str], escapes: bool) -> None:
        self.draft = draft
        self.escapes = escapes
        self.exact = writes
        self.known = {name.rpartition(".")[2] for name in writes}
        self.known |= {name for name, path in draft.imported.items() if self._is_write(path)}
        passed = any(
            draft.call_of(node) is None
            for name in draft.given
            for node in draft.reads.get(name, ())
        )
        self.possible = bool(writes or escapes or passed or "call_tool" in draft.script.words)

    def _is_write(self, path: str) -> bool:
        return path.rpartition(".")[2] in self.known

    def _name(self, call: Node) -> str | None:
        callee = self.draft.callee(call)
        if callee.type == "attribute":
            return self.draft.text(field(callee, "attribute"))
        return self.draft.text(callee) if callee.type == "identifier" else None

    def is_direct(self, call: Node) -> bool:
        name = self._name(call)
        if name == "call_tool" and (given := arguments(call)):
            return plain_string(given[0], self.draft.data) in self.exact
        return name in self.known

    def _is_unknown(self, call: Node) -> bool:
        draft, name = self.draft, self._name(call)
        if name is None:
            return not draft.is_hook(draft.callee(call), "_tc_later")
        if name == "call_tool":
            return not (given := arguments(call)) or plain_string(given[0], draft.data) is None
        if name in draft.skills:
            return bool(self.exact)
        if name == "map":
            return any(self._is_write(draft.text(given)) for given in arguments(call)[:1])
        callee = draft.callee(call)
        if callee.type == "identifier":
            return name in draft.variables or (is_ours(draft, callee) and name in draft.imported)
        # A server under another name, as in `shop = mcp.shop`.
        owner = field(callee, "object")
        if not self.escapes or owner.type != "identifier" or name in draft.functions:
            return False
        if draft.text(owner) in draft.variables:
            return not types_with(name)
        return draft.path(owner).startswith("mcp.")

    @cached_property
    def calls(self) -> list[Node]:
        """In source order."""
        draft = self.draft
        everything = draft.nodes["call"] if self.possible else []
        by_name = defaultdict(list)
        for call in everything:
            by_name[self._name(call)].append(call)
        todo = [call for call in everything if self.is_direct(call) or self._is_unknown(call)]
        found = set(todo)
        while todo:
            scope = draft.scope(todo.pop())
            if scope is None:
                continue
            name = scope.child_by_field_name("name")
            callers = by_name.pop(draft.text(name), []) if name else []
            found.update(callers)
            todo += [*callers, scope]
        return [call for call in everything if call in found]


def rewrite_generators(draft: Draft, written: frozenset[str], *, escapes: bool) -> None:
    if not draft.nodes["generator_expression"]:
        return
    writes = _Writes(draft, written, escapes)
    for node in draft.nodes["generator_expression"]:
        if is_read_whole(draft, node):
            continue
        taker = draft.taker(node)
        consumer = draft.path(draft.callee(taker)) if taker else ""
        stops = taker is not None and consumer in _DECISIVE and arguments(taker)[0] == node
        scope = draft.scope(node)
        # The rewriting adds an outer loop, and inner ones cannot see the names of a class body.
        stops = stops and not (scope and scope.type == "class_definition")
        risky = draft.between(writes.calls, node)
        if any(writes.is_direct(call) for call in risky) or (risky and not stops):
            raise Unsupported(
                "a call that may write inside a generator expression, as it would make them all",
                line_of(node),
                "Use a for loop",
            )
        once = draft.shim("iterators", "once")
        if stops:
            _stop_early(draft, node, _DECISIVE[consumer])
        else:
            draft.differs(node, "a generator expression runs to its end at once")
        draft.replace(node.children[0], f"({once}([")
        draft.replace(node.children[-1], "]))")


def _stop_early(draft: Draft, node: Node, decisive: bool | None) -> None:
    scan = f"_tc_scan{node.start_byte}"
    clause = f" for {scan} in [{draft.shim('iterators', 'Scan')}({decisive})] "
    draft.wrap(field(node, "body"), f"{scan}.put((", f")){clause}")
    for part in parts(node):
        if part.type == "for_in_clause":
            draft.wrap(field(part, "right"), f" {scan}.over(")


def rewrite_iterators(draft: Draft, *, uses_host: bool) -> None:
    waits = uses_host or not draft.script.words.isdisjoint(_CLOCK)
    stepping = _step_in_python(draft) if waits and draft.script.words & _LAZY else set()
    _serve_next(draft, stepping)
    if not waits:
        return
    for call in draft.calls_to("map"):
        if is_stepped(draft, call) or is_read_whole(draft, call):
            shim = "Map" if is_stepped(draft, call) else "map_now"
            draft.replace(draft.callee(call), draft.shim("iterators", shim))
    for call in draft.calls_to("filter"):
        if is_read_whole(draft, call):
            draft.replace(draft.callee(call), draft.shim("iterators", "filter_now"))
    if "islice" in draft.script.words:
        for call in draft.nodes["call"]:
            if draft.path(draft.callee(call)) == "itertools.islice":
                draft.replace(draft.callee(call), draft.shim("iterators", "islice"))
    for builtin in ("sorted", "min", "max"):
        for call in draft.calls_to(builtin):
            if any(_may_wait(draft, given) for given in arguments(call)):
                draft.wrap(draft.callee(call), f"{draft.shim('iterators', 'keyed')}(")


def _step_in_python(draft: Draft) -> set[Node]:
    """Replace the builtins that `is_stepped` looks through or ends at. Returns their calls."""
    shims = {call: "Enumerate" for call in draft.calls_to("enumerate") if is_stepped(draft, call)}
    for builtin in ("all", "any", "zip"):
        for call in draft.calls_to(builtin):
            if all(given.type != "call" for given in arguments(call)):
                continue
            if builtin != "zip":
                shims[call] = f"{builtin}_of"
            elif is_stepped(draft, call):
                shims[call] = "Zip"
            elif is_read_whole(draft, call):
                shims[call] = "zip_now"
    for call, shim in shims.items():
        draft.replace(draft.callee(call), draft.shim("iterators", shim))
    return set(shims)


def _serve_next(draft: Draft, iterators: set[Node]) -> None:
    """`next` refuses the lists that Monty gives for `zip` and the like, and for `paginate`."""
    if not (nexts := draft.calls_to("next")):
        return
    for builtin in ("enumerate", "reversed", "zip"):
        for call in draft.calls_to(builtin):
            if call not in iterators and not is_read_whole(draft, call):
                draft.wrap(call, f"{draft.shim('iterators', 'once')}(")
    if "paginate" in draft.script.words:
        stored = [
            call
            for call in nexts
            if any(given.type != "generator_expression" for given in arguments(call)[:1])
        ]
        for call in stored:
            draft.replace(draft.callee(call), draft.shim("pages", "take"))
        if stored:
            draft.header.append((f"{draft.shim('pages', 'lists')}.tracked = True", None))


def _may_wait(draft: Draft, argument: Node) -> bool:
    if argument.type != "keyword_argument" or draft.text(field(argument, "name")) != "key":
        return False
    key = field(argument, "value")
    return key.type != "lambda" or bool(draft.between(draft.nodes["call"], key))
