"""Imports, builtins and methods: what Monty has, what a shim adds, and what is refused."""

import builtins
import sys
from collections.abc import Iterator

from tree_sitter import Node

from toolcell.engines.monty.draft import Draft, Unsupported, arguments, field
from toolcell.engines.monty.gaps import (
    BUNDLED,
    MISSING_BUILTINS,
    MISSING_METHODS,
    STAND_INS,
    types_with,
)
from toolcell.script.syntax import line_of, parts, plain_string

OURS = frozenset({"mcp", "actions", "toolcell", "skills"})

_PATCHES = {
    f"{module}.{name}": (shim, name)
    for module, shim, names in [
        ("asyncio", "asyncio", "as_completed create_task gather iscoroutine run"),
        ("asyncio", "asyncio", "get_event_loop get_running_loop to_thread wait wait_for"),
        ("asyncio", "sync", "BoundedSemaphore Event Lock Semaphore TaskGroup"),
        ("asyncio", "errors", "CancelledError"),
        ("dataclasses", "library", "asdict replace"),
        ("datetime", "library", "UTC"),
        ("functools", "library", "wraps"),
        ("json", "library", "loads"),
        ("re", "re", "Pattern U UNICODE VERBOSE X compile findall finditer fullmatch"),
        ("re", "re", "match search split sub subn"),
        ("typing", "library", "TypedDict"),
    ]
    for name in names.split()
} | {
    "asyncio.TimeoutError": ("errors", "Timeout"),
    "asyncio.ensure_future": ("asyncio", "create_task"),
    "sys.exit": ("errors", "leave"),
}
_BUILTINS = {
    "callable": ("builtins", "is_callable"),
    "exit": ("errors", "leave"),
    "help": ("tools", "describe"),
    "quit": ("errors", "leave"),
} | {
    name: ("errors", name)
    for name in ("ConnectionError", "EnvironmentError", "IOError", "StopAsyncIteration")
}
_NAMED_TUPLES = frozenset({"NamedTuple", "isocalendar", "namedtuple"})
_ADDED_METHODS = frozenset(
    {"flush", "isocalendar", "maketrans", "translate", "utcfromtimestamp", "utcnow", "write"}
)


def _patch(draft: Draft, path: str) -> tuple[str, str] | None:
    """The shim that stands in for a module's member."""
    if path == "json.dumps" and (draft.skills or draft.script.words & _NAMED_TUPLES):
        return "library", "dumps"
    return _PATCHES.get(path)


def _imports(draft: Draft) -> Iterator[tuple[Node, str, list[tuple[str, str]]]]:
    """Each import, with the module after `from` (if any) and its (name, alias or "") pairs."""
    for node in (*draft.nodes["import_statement"], *draft.nodes["import_from_statement"]):
        module = node.child_by_field_name("module_name")
        names = [
            (_dotted(draft, field(item, "name")), draft.text(field(item, "alias")))
            if item.type == "aliased_import"
            else (_dotted(draft, item), "")
            for item in node.children_by_field_name("name")
        ]
        yield node, _dotted(draft, module) if module else "", names


def _dotted(draft: Draft, node: Node) -> str:
    return "".join(draft.text(node).replace("\\", "").split())


def read_imports(draft: Draft) -> None:
    for _, module, names in _imports(draft):
        for name, alias in names:
            if module:
                draft.imported[alias or name] = f"{module}.{name}"
            elif alias:
                draft.imported[alias] = name
            else:
                root = name.partition(".")[0]
                draft.imported[root] = root
    for name in ("asyncio", "json"):
        if name in draft.reads:
            draft.header.append((f"import {name}", None))


def rewrite_imports(draft: Draft) -> None:
    for node in draft.nodes["future_import_statement"]:
        _restate(draft, node, ["pass"])
    for node, module, names in _imports(draft):
        for path in [module] if module else [name for name, _ in names]:
            _check_module(draft, path, line_of(node))
        if module.partition(".")[0] in OURS and not names:
            _restate(draft, node, ["pass"])
        statements = [_import(draft, module, name, alias, line_of(node)) for name, alias in names]
        if any("_tc_" in statement for statement in statements):
            _restate(draft, node, statements)


def _restate(draft: Draft, node: Node, statements: list[str]) -> None:
    breaks = node.end_point[0] - node.start_point[0]
    draft.splice(node.start_byte, node.end_byte, "; ".join(statements) + ("; 0" if breaks else ""))
    if breaks:
        draft.wrap(node, "", "+0")


def _check_module(draft: Draft, module: str, line: int) -> None:
    if module in STAND_INS:
        # Loaded ahead, because an import inside a builtin's callback cannot reach the host.
        draft.header.append((f"import {module} as _tc_module", line))
    elif module not in BUNDLED and module.partition(".")[0] in sys.stdlib_module_names:
        raise Unsupported(f"the module {module}", line)


def _import(draft: Draft, module: str, name: str, alias: str, line: int) -> str:
    path = f"{module}.{name}" if module else name
    root, *steps = path.split(".")
    if root in OURS:
        if not module and not alias:
            return f"{root} = _tc_{root}"
        return f"{alias or name} = {'.'.join([f'_tc_{root}', *steps])}"
    if patch := _patch(draft, path):
        return f"{alias or name} = {draft.shim(*patch)}"
    if module:
        _check_member(draft, module, name, line)
    return f"{f'from {module} ' if module else ''}import {name}{f' as {alias}' if alias else ''}"


def _check_member(draft: Draft, module: str, name: str, line: int) -> None:
    """Ask Monty itself, before the script starts, so that no list here can be out of date."""
    if (module in BUNDLED or module in STAND_INS) and name != "environ":
        check = f"hasattr(_tc_module, {name!r}) or _tc_ask('lacks', {module!r}, {name!r}, {line})"
        draft.header.append((f"import {module} as _tc_module; {check}", line))


def rewrite_names(draft: Draft) -> None:
    checked = set()
    for name, nodes in draft.attributes.items():
        for node in nodes:
            owner = field(node, "object")
            module = draft.path(owner) if owner.type != "attribute" else ""
            if module not in BUNDLED and module not in STAND_INS:
                _method(draft, node, name)
            elif patch := _patch(draft, path := f"{module}.{name}"):
                if module in ("asyncio", "json") or draft.text(owner) in draft.imported:
                    draft.replace(node, draft.shim(*patch))
            elif path not in checked:
                checked.add(path)
                _check_member(draft, module, name, line_of(node))
                if path in ("re.ASCII", "re.A"):
                    draft.differs(node, r"re.ASCII has no effect, so \w and \d match any script")
    for name in MISSING_BUILTINS & draft.reads.keys():
        if draft.binds(name) or name in draft.given:
            continue
        if name not in _BUILTINS:
            raise Unsupported(f"the builtin {name}", line_of(draft.reads[name][0]))
        draft.header.append((f"{name} = {draft.shim(*_BUILTINS[name])}", None))
    for call in draft.calls_to("hasattr"):
        given = arguments(call)
        literal = plain_string(given[1], draft.data) if len(given) == 2 else None
        if literal and (kinds := types_with(literal)):
            draft.replace(draft.callee(call), draft.shim("builtins", "has"))
            draft.wrap(given[1], "", f", {kinds!r}")
    for node in (*draft.attributes.get("stdout", ()), *draft.attributes.get("stderr", ())):
        taker = draft.taker(node)
        if taker and draft.path(draft.callee(taker)) in ("csv.writer", "csv.DictWriter"):
            draft.wrap(node, f"{draft.shim('builtins', 'extended')}(")
    for call in draft.calls_to("object"):
        draft.replace(draft.callee(call), draft.shim("builtins", "Object"))
    _dates(draft)
    _typed_dicts(draft)
    _method_values(draft)
    if "re" in draft.script.words:
        if "re" in draft.imported and draft.defines("re") and "re" in draft.reads:
            problem = "with `re` also used as a variable, `$` does not match before a last newline"
            draft.differs(draft.reads["re"][0], problem)
        for node in draft.nodes["string_content"]:
            if draft.data.startswith(b"(?a", node.start_byte):
                draft.differs(node, r"(?a) has no effect, so \w and \d match any script")


def _method(draft: Draft, node: Node, name: str) -> None:
    if name in draft.functions or draft.call_of(node) is None or is_ours(draft, node):
        return
    if name in _ADDED_METHODS:
        draft.wrap(field(node, "object"), f"{draft.shim('builtins', 'extended')}(")
    elif name in MISSING_METHODS:
        raise Unsupported(f"the method {name}()", line_of(node))
    elif name == "cancel" and draft.script.words & {"create_task", "ensure_future"}:
        raise Unsupported("cancelling a task", line_of(node))


def is_ours(draft: Draft, node: Node) -> bool:
    """Whether an attribute hangs from `mcp`, `actions` or a bare tool name."""
    for _ in range(8):
        if node.type != "attribute":
            root = draft.path(node).partition(".")[0]
            return root in OURS or root in draft.given
        node = field(node, "object")
    return False


def _dates(draft: Draft) -> None:
    if "datetime" not in draft.script.words:
        return
    for call in draft.nodes["call"] if "timedelta" in draft.script.words else ():
        if draft.path(callee := draft.callee(call)) in ("timedelta", "datetime.timedelta"):
            values = [given.child_by_field_name("value") or given for given in arguments(call)]
            if any(value.type != "integer" for value in values):
                draft.replace(callee, draft.shim("dates", "duration"))
    for node in draft.attributes.get("fromisoformat", ()):
        if _reads_dates(draft, node) and (parse := draft.call_of(node)):
            draft.wrap(field(parse, "arguments"), f"({draft.shim('dates', 'iso')}")


def _reads_dates(draft: Draft, method: Node) -> bool:
    owner = draft.path(field(method, "object")).removeprefix("datetime.")
    return draft.text(field(method, "attribute")) == "fromisoformat" and owner in (
        "date",
        "datetime",
    )


def _typed_dicts(draft: Draft) -> None:
    """Calling a TypedDict makes a plain dict."""
    typed = {"TypedDict"}
    for name, node in draft.classes.items():
        bases = node.child_by_field_name("superclasses")
        if bases and any(draft.text(base).rpartition(".")[2] in typed for base in parts(bases)):
            typed.add(name)
            draft.replace(bases, "")
            for read in draft.reads.get(name, ()):
                if draft.call_of(read):
                    draft.replace(read, "{}.__class__" if draft.binds("dict") else "dict")


def _method_values(draft: Draft) -> None:
    """`key=d.get` and `map(str.strip, ...)`: Monty can call a builtin's method, but not pass it."""
    values = [
        field(node, "value")
        for node in draft.nodes["keyword_argument"]
        if draft.text(field(node, "name")) == "key"
    ]
    for call in (*draft.calls_to("map"), *draft.calls_to("filter")):
        values += arguments(call)[:1]
    for node in values:
        if node.type != "attribute" or is_ours(draft, node):
            continue
        owner, name = field(node, "object"), draft.text(field(node, "attribute"))
        if not types_with(name) or _patch(draft, draft.path(node)):
            continue
        if isinstance(getattr(builtins, draft.path(owner), None), type):
            draft.replace(node, f"(lambda _tc_o, *_tc_a: _tc_o.{name}(*_tc_a))")
        else:
            given = (
                f"{draft.shim('dates', 'iso')}(*_tc_a)" if _reads_dates(draft, node) else "*_tc_a"
            )
            draft.wrap(owner, f"(lambda _tc_o: lambda *_tc_a: _tc_o.{name}({given}))(")
            draft.splice(owner.end_byte, node.end_byte, "")
