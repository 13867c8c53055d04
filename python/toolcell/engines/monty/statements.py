"""Rewrites the statements that Monty lacks or runs differently."""

import builtins

from tree_sitter import Node

from toolcell.engines.monty.gaps import IGNORED_METHODS, MISSING_BUILTINS
from toolcell.engines.monty.source import MontySource, Unsupported, arguments, field, token
from toolcell.script.syntax import inside, line_of, parts

_EXCEPTIONS = frozenset(
    name
    for name, value in vars(builtins).items()
    if isinstance(value, type) and issubclass(value, BaseException)
)


def rewrite_exceptions(source: MontySource) -> None:
    """See runtimes/monty/tc_errors.py."""
    ours = _exception_classes(source)
    for name in (_EXCEPTIONS & source.reads.keys()) | ours:
        for node in source.reads.get(name, ()):
            call = source.call_of(node)
            if call and (name in ours or not _has_fixed_message(call)):
                source.wrap(node, f"{source.shim('errors', 'maker')}(")
    for node in source.nodes["except_clause"]:
        _handler(source, node)
    for node in source.nodes["raise_statement"]:
        _raise(source, node)
    if "exception" not in source.functions:
        for node in source.attributes.get("exception", ()):
            if (call := source.call_of(node)) and not arguments(call):
                source.wrap(call, f"{source.shim('errors', 'arrived')}(")
    if "errors" not in source.shims and not source.script.words & {
        "return_exceptions",
        "ToolError",
    }:
        return
    for call in source.calls_to("isinstance"):
        given = arguments(call)
        if len(given) == 2 and any(
            word in source.text(given[1]) for word in ("Error", "Exception")
        ):
            source.replace(source.callee(call), source.shim("errors", "matches"))
    for node in source.attributes.get("__cause__", ()):
        if source.parent(node).child_by_field_name("left") != node:
            source.wrap(node, f"{source.shim('errors', 'arrived')}(")


def _has_fixed_message(call: Node) -> bool:
    """Whether there is no argument, or one string with no field or escape in it."""
    given = arguments(call)
    if [argument.type for argument in given] != ["string"]:
        return not given
    return all(part.type != "interpolation" and not part.child_count for part in parts(given[0]))


def _exception_classes(source: MontySource) -> set[str]:
    ours = {"ToolError", "ToolDenied"}
    for name, node in source.classes.items():
        bases = node.child_by_field_name("superclasses")
        for base in parts(bases) if bases else ():
            last = source.text(base).rpartition(".")[2]
            if base.type != "keyword_argument" and (
                last in ours or last in _EXCEPTIONS or last.endswith("Error")
            ):
                ours.add(name)
                source.wrap(base, f"{source.shim('errors', 'base')}(")
    return ours


def _handler(source: MontySource, node: Node) -> None:
    keyword, colon = node.children[0], token(node, ":")
    if token(node, "*") or colon is None:
        raise Unsupported("exception groups (except*)", line_of(node))
    hit = source.shim("errors", "hit")
    named = [part for part in parts(node) if part.end_byte <= colon.start_byte]
    if not named:
        source.replace(keyword, f"except {hit}(BaseException)")
        return
    end = named[-1].end_byte
    holder = named[-1] if named[-1].type == "as_pattern" else node
    if word := token(holder, "as"):
        name = source.data[word.end_byte : end].decode().replace("\\", "").strip()
        bind, current = source.shim("errors", "bind"), source.shim("errors", "current")
        source.splice(word.start_byte, end, f"and {bind}({name} := {current}())")
        end = word.start_byte
    source.surround(keyword.end_byte, end, f" {hit}((", ")) ")


def _raise(source: MontySource, node: Node) -> None:
    if not (values := parts(node)):
        return
    error = values[0]
    if len(values) == 1 and error.type == "call":
        given = [argument.type for argument in arguments(error)]
        native = source.path(source.callee(error)) in _EXCEPTIONS - MISSING_BUILTINS
        if native and given in ([], ["string"]):
            return
    line = None if source.is_skill else line_of(node)
    source.wrap(error, f" {source.shim('errors', 'raising')}(", f", {line}) ")
    if len(values) > 1:
        source.wrap(values[1], f" {source.shim('errors', 'cause')}(")


def rewrite_classes(source: MontySource) -> None:
    for name in sorted(IGNORED_METHODS & source.functions.keys()):
        raise Unsupported(f"the special method {name}", line_of(source.functions[name][0]))
    for call in source.calls_to("super"):
        _super(source, call)
    for node in source.nodes["decorator"]:
        for call in parts(node):
            if call.type == "call" and source.path(source.callee(call)) == "dataclasses.dataclass":
                for option in arguments(call):
                    if "".join(source.text(option).split()) == "order=True":
                        raise Unsupported("dataclass(order=True)", line_of(node))


def _super(source: MontySource, call: Node) -> None:
    use, method = source.parent(call), source.scope(call)
    owner = source.scope(method) if method else None
    if (
        method is None
        or owner is None
        or (use.type, owner.type) != ("attribute", "class_definition")
    ):
        raise Unsupported("super() outside `super().method(...)` in a method", line_of(call))
    names = inside(source.nodes["identifier"], field(method, "parameters"))
    if not names:
        raise Unsupported("super() in a method without `self`", line_of(call))
    given = f"{source.text(field(owner, 'name'))}, {source.text(names[0])}"
    name = source.text(field(use, "attribute"))
    source.replace(use, f"{source.shim('builtins', 'inherited')}({given}, {name!r})")


def rewrite_deletes(source: MontySource) -> None:
    """Monty itself refuses what is left: `del name` and `del x.name`."""
    for node in source.nodes["delete_statement"]:
        targets = parts(node)
        if targets[0].type == "expression_list":
            targets = parts(targets[0])
        keys = [target.children_by_field_name("subscript") for target in targets]
        if any(len(key) != 1 for key in keys):
            continue
        if any(key.type == "slice" for (key,) in keys):
            if len(keys) == 1 and [part.type for part in keys[0][0].children].count(":") == 1:
                source.splice(node.start_byte, targets[0].start_byte, "")
                source.wrap(targets[0], "", " = []")
            continue
        source.splice(node.start_byte, targets[0].start_byte, "")
        for target in targets:
            source.wrap(field(target, "value"), f"{source.shim('builtins', 'delete')}(", "")
            for bracket in target.children:
                if bracket.type in ("[", "]"):
                    source.replace(bracket, ", (" if bracket.type == "[" else "))")


def declare_shadowed_builtins(source: MontySource) -> None:
    """Unless a global of its name is bound earlier, `[id for id in ids]` reads the builtin."""
    for name in sorted(source.variables & vars(builtins).keys() - MISSING_BUILTINS):
        if not name.startswith("_") and name not in ("copyright", "credits", "license"):
            source.header.append((f"{name} = {name}", None))


def rewrite_labels(source: MontySource) -> None:
    """`f"{x=}"` prints its own source, which must be the script's and not ours."""
    for node in source.nodes["interpolation"]:
        if (equals := token(node, "=")) and (after := equals.next_sibling):
            label = source.data[node.start_byte + 1 : after.start_byte].decode()
            source.wrap(node, f"{{{label!r}}}", "")
            source.replace(equals, "!r" if after.type == "}" else "")


def rewrite_async(source: MontySource) -> None:
    if "_tc_await" in source.reads:
        source.header.append((f"_tc_await = {source.shim('asyncio', 'awaitable')}", None))
    for node in source.nodes["with_statement"]:
        _with(source, node)
    if "async" not in source.script.code:
        return
    for node in (*source.nodes["for_statement"], *source.nodes["for_in_clause"]):
        if node.children[0].type == "async":
            source.splice(node.start_byte, node.children[1].start_byte, "")
            source.wrap(field(node, "right"), f" {source.shim('sync', 'iterated')}(")
    for name, definitions in source.functions.items():
        if any(node.children[0].type == "async" for node in definitions):
            for node in (*source.reads.get(name, ()), *source.attributes.get(name, ())):
                if call := source.call_of(node):
                    _track(source, call, name)


def _with(source: MontySource, node: Node) -> None:
    if node.children[0].type == "async":
        source.splice(node.start_byte, node.children[1].start_byte, "")
        manager = source.shim("sync", "Entered")
    elif "__exit__" in source.functions:
        manager = source.shim("errors", "managed")
    else:
        return
    for item in parts(token(node, "with_clause") or node):
        value = field(item, "value")
        source.wrap(parts(value)[0] if value.type == "as_pattern" else value, f" {manager}(")


def _track(source: MontySource, call: Node, name: str) -> None:
    """Monty drops a coroutine that nobody awaits without a word."""
    consumer = source.consumer(call)
    if consumer and source.is_hook(consumer, "_tc_await"):
        return
    if source.parent(call).type == "expression_statement" and source.scope(call) is None:
        source.wrap(call, f"{source.shim('asyncio', 'settle')}(")
    else:
        line = None if source.is_skill else line_of(call)
        source.wrap(call, f"{source.shim('asyncio', 'made')}(", f", {name!r}, {line})")
