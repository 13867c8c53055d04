"""Rewrites the statements that Monty lacks or runs differently."""

import builtins

from tree_sitter import Node

from toolcell.engines.monty.draft import Draft, Unsupported, arguments, field, token
from toolcell.engines.monty.gaps import IGNORED_METHODS, MISSING_BUILTINS
from toolcell.script.syntax import line_of, parts

_EXCEPTIONS = frozenset(
    name
    for name, value in vars(builtins).items()
    if isinstance(value, type) and issubclass(value, BaseException)
)


def rewrite_exceptions(draft: Draft) -> None:
    """See runtimes/monty/tc_errors.py."""
    ours = _exception_classes(draft)
    for name in (_EXCEPTIONS & draft.reads.keys()) | ours:
        for node in draft.reads.get(name, ()):
            call = draft.call_of(node)
            if call and (name in ours or [a.type for a in arguments(call)] not in ([], ["string"])):
                draft.wrap(node, f"{draft.shim('errors', 'maker')}(")
    for node in draft.nodes["except_clause"]:
        _handler(draft, node)
    for node in draft.nodes["raise_statement"]:
        _raise(draft, node)
    if "exception" not in draft.functions:
        for node in draft.attributes.get("exception", ()):
            if (call := draft.call_of(node)) and not arguments(call):
                draft.wrap(call, f"{draft.shim('errors', 'arrived')}(")
    if "errors" not in draft.shims and not draft.script.words & {"return_exceptions", "ToolError"}:
        return
    for call in draft.calls_to("isinstance"):
        given = arguments(call)
        if len(given) == 2 and any(word in draft.text(given[1]) for word in ("Error", "Exception")):
            draft.replace(draft.callee(call), draft.shim("errors", "matches"))
    for node in draft.attributes.get("__cause__", ()):
        if draft.parent(node).child_by_field_name("left") != node:
            draft.wrap(node, f"{draft.shim('errors', 'arrived')}(")


def _exception_classes(draft: Draft) -> set[str]:
    ours = {"ToolError", "ToolDenied"}
    for name, node in draft.classes.items():
        bases = node.child_by_field_name("superclasses")
        for base in parts(bases) if bases else ():
            last = draft.text(base).rpartition(".")[2]
            if base.type != "keyword_argument" and (
                last in ours or last in _EXCEPTIONS or last.endswith("Error")
            ):
                ours.add(name)
                draft.wrap(base, f"{draft.shim('errors', 'base')}(")
    return ours


def _handler(draft: Draft, node: Node) -> None:
    keyword, colon = node.children[0], token(node, ":")
    if token(node, "*") or colon is None:
        raise Unsupported("exception groups (except*)", line_of(node))
    hit = draft.shim("errors", "hit")
    named = [part for part in parts(node) if part.end_byte <= colon.start_byte]
    if not named:
        draft.replace(keyword, f"except {hit}(BaseException)")
        return
    end = named[-1].end_byte
    holder = named[-1] if named[-1].type == "as_pattern" else node
    if word := token(holder, "as"):
        name = draft.data[word.end_byte : end].decode().replace("\\", "").strip()
        bind, current = draft.shim("errors", "bind"), draft.shim("errors", "current")
        draft.splice(word.start_byte, end, f"and {bind}({name} := {current}())")
        end = word.start_byte
    draft.surround(keyword.end_byte, end, f" {hit}((", ")) ")


def _raise(draft: Draft, node: Node) -> None:
    if not (values := parts(node)):
        return
    error = values[0]
    if len(values) == 1 and error.type == "call":
        given = [argument.type for argument in arguments(error)]
        native = draft.path(draft.callee(error)) in _EXCEPTIONS - MISSING_BUILTINS
        if native and given in ([], ["string"]):
            return
    line = None if draft.is_skill else line_of(node)
    draft.wrap(error, f" {draft.shim('errors', 'raising')}(", f", {line}) ")
    if len(values) > 1:
        draft.wrap(values[1], f" {draft.shim('errors', 'cause')}(")


def rewrite_classes(draft: Draft) -> None:
    for name in sorted(IGNORED_METHODS & draft.functions.keys()):
        raise Unsupported(f"the special method {name}", line_of(draft.functions[name][0]))
    for call in draft.calls_to("super"):
        _super(draft, call)
    for node in draft.nodes["decorator"]:
        for call in parts(node):
            if call.type == "call" and draft.path(draft.callee(call)) == "dataclasses.dataclass":
                for option in arguments(call):
                    if "".join(draft.text(option).split()) == "order=True":
                        raise Unsupported("dataclass(order=True)", line_of(node))


def _super(draft: Draft, call: Node) -> None:
    use, method = draft.parent(call), draft.scope(call)
    owner = draft.scope(method) if method else None
    if (
        method is None
        or owner is None
        or (use.type, owner.type) != ("attribute", "class_definition")
    ):
        raise Unsupported("super() outside `super().method(...)` in a method", line_of(call))
    names = draft.between(draft.nodes["identifier"], field(method, "parameters"))
    if not names:
        raise Unsupported("super() in a method without `self`", line_of(call))
    given = f"{draft.text(field(owner, 'name'))}, {draft.text(names[0])}"
    name = draft.text(field(use, "attribute"))
    draft.replace(use, f"{draft.shim('builtins', 'inherited')}({given}, {name!r})")


def rewrite_deletes(draft: Draft) -> None:
    """Monty itself refuses what is left: `del name` and `del x.name`."""
    for node in draft.nodes["delete_statement"]:
        targets = parts(node)
        if targets[0].type == "expression_list":
            targets = parts(targets[0])
        keys = [target.children_by_field_name("subscript") for target in targets]
        if any(len(key) != 1 for key in keys):
            continue
        if any(key.type == "slice" for (key,) in keys):
            if len(keys) == 1 and [part.type for part in keys[0][0].children].count(":") == 1:
                draft.splice(node.start_byte, targets[0].start_byte, "")
                draft.wrap(targets[0], "", " = []")
            continue
        draft.splice(node.start_byte, targets[0].start_byte, "")
        for target in targets:
            draft.wrap(field(target, "value"), f"{draft.shim('builtins', 'delete')}(", "")
            for bracket in target.children:
                if bracket.type in ("[", "]"):
                    draft.replace(bracket, ", (" if bracket.type == "[" else "))")


def declare_shadowed_builtins(draft: Draft) -> None:
    """Unless a global of its name is bound earlier, `[id for id in ids]` reads the builtin."""
    for name in sorted(draft.variables & vars(builtins).keys() - MISSING_BUILTINS):
        if not name.startswith("_") and name not in ("copyright", "credits", "license"):
            draft.header.append((f"{name} = {name}", None))


def rewrite_labels(draft: Draft) -> None:
    """`f"{x=}"` prints its own source, which must be the script's and not ours."""
    for node in draft.nodes["interpolation"]:
        if (equals := token(node, "=")) and (after := equals.next_sibling):
            label = draft.data[node.start_byte + 1 : after.start_byte].decode()
            draft.wrap(node, f"{{{label!r}}}", "")
            draft.replace(equals, "!r" if after.type == "}" else "")


def rewrite_async(draft: Draft) -> None:
    if "_tc_await" in draft.reads:
        draft.header.append((f"_tc_await = {draft.shim('asyncio', 'awaitable')}", None))
    for node in draft.nodes["with_statement"]:
        _with(draft, node)
    if "async" not in draft.script.code:
        return
    for node in (*draft.nodes["for_statement"], *draft.nodes["for_in_clause"]):
        if node.children[0].type == "async":
            draft.splice(node.start_byte, node.children[1].start_byte, "")
            draft.wrap(field(node, "right"), f" {draft.shim('sync', 'iterated')}(")
    for name, definitions in draft.functions.items():
        if any(node.children[0].type == "async" for node in definitions):
            for node in (*draft.reads.get(name, ()), *draft.attributes.get(name, ())):
                if call := draft.call_of(node):
                    _track(draft, call, name)


def _with(draft: Draft, node: Node) -> None:
    if node.children[0].type == "async":
        draft.splice(node.start_byte, node.children[1].start_byte, "")
        manager = draft.shim("sync", "Entered")
    elif "__exit__" in draft.functions:
        manager = draft.shim("errors", "managed")
    else:
        return
    for item in parts(token(node, "with_clause") or node):
        value = field(item, "value")
        draft.wrap(parts(value)[0] if value.type == "as_pattern" else value, f" {manager}(")


def _track(draft: Draft, call: Node, name: str) -> None:
    """Monty drops a coroutine that nobody awaits without a word."""
    taker = draft.taker(call)
    if taker and draft.is_hook(taker, "_tc_await"):
        return
    if draft.parent(call).type == "expression_statement" and draft.scope(call) is None:
        draft.wrap(call, f"{draft.shim('asyncio', 'settle')}(")
    else:
        line = None if draft.is_skill else line_of(call)
        draft.wrap(call, f"{draft.shim('asyncio', 'made')}(", f", {name!r}, {line})")
