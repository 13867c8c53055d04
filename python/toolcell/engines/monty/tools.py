"""Gives a script the tool names that it mentions, and marks each call with its line."""

from tree_sitter import Node

from toolcell.engines.base import Job
from toolcell.engines.monty.draft import Draft, field
from toolcell.engines.monty.gaps import BUNDLED
from toolcell.engines.monty.laziness import is_read_whole, is_stepped
from toolcell.engines.monty.library import OURS, is_ours
from toolcell.script.syntax import line_of

_ANSWERED = ("search_tools", "describe_tool", "get_run")
_HELPERS = frozenset({*_ANSWERED, "call_tool", "paginate"})
NAMES = _HELPERS | OURS | {"ToolError", "ToolDenied", "inputs"}
_STOPS_EARLY = frozenset({"all", "any", "break", "islice", "next", "takewhile", "zip"})
_BLOCK, _LATER, _LAZY = range(3)


def uses_tools(draft: Draft) -> bool:
    words = draft.script.words
    return not (words.isdisjoint(_HELPERS) and words.isdisjoint(OURS | draft.given))


def bind_names(draft: Draft, job: Job) -> bool:
    """Returns whether `mcp`, a server or `actions` may be held under some other name."""
    roots = {path.partition(".")[0] for path in draft.imported.values()}
    words = draft.script.words
    wanted = (NAMES | draft.given) & (draft.reads.keys() | roots)
    if "toolcell" in wanted:
        wanted |= (NAMES & words) | {"inputs"}
    if not wanted:
        return False
    escapes = False
    values = {}
    for name in sorted(wanted & NAMES - {"toolcell"}):
        if name in ("mcp", "actions"):
            values[name], escaped = _namespace(draft, job, name, "toolcell" in wanted)
            escapes |= escaped
        else:
            values[name] = _helper(draft, name)
    if "toolcell" in wanted:
        members = ", ".join(f"{name!r}: _tc_{name}" for name in values)
        values["toolcell"] = f"{draft.shim('tools', 'bag')}({{{members}}})"
    lines = [f"{name} = _tc_{name} = {value}" for name, value in values.items()]
    for name in sorted(wanted & job.skills.keys()):
        skills = f"{draft.shim('core', 'link')}.skills"
        lines.append(f"{name} = lambda *args, **kwargs: {skills}.{name}(*args, **kwargs)")
    for name in sorted(wanted & set(job.tools)):
        paths = sorted({_below(draft, node)[0] for node in draft.reads.get(name, ())} - {""})
        lines.append(f"{name} = {draft.shim('tools', 'tree')}('bare', {name!r}, {paths!r})")
    if "getattr" in draft.reads and uses_tools(draft):
        lines.append(f"getattr = {draft.shim('tools', 'lookup')}")
    draft.header += [(line, None) for line in lines]
    return escapes


def _helper(draft: Draft, name: str) -> str:
    if name in _ANSWERED:
        return f"{draft.shim('tools', 'Tool')}('helper', {name!r})"
    if name == "call_tool":
        return f"{draft.shim('tools', 'CallTool')}('exact', {name!r})"
    if name == "paginate":
        return f"{draft.shim('pages', 'Paginate')}('helper', {name!r})"
    if name in ("inputs", "skills"):
        return f"{draft.shim('core', 'link')}.{name}"
    return draft.shim("errors", name)


def _below(draft: Draft, node: Node) -> tuple[str, bool]:
    """The dotted names that follow a name, and whether the last of them is called."""
    steps = []
    while (parent := draft.parent(node)).type in ("attribute", "list_splat"):
        if parent.type == "attribute":
            name = draft.text(field(parent, "attribute"))
            if name.startswith("__"):
                break
            steps.append(name)
        node = parent
    return ".".join(steps), draft.call_of(node) is not None


def _namespace(draft: Draft, job: Job, root: str, escapes: bool) -> tuple[str, bool]:
    depth = 2 if root == "mcp" else 1
    paths = set()
    for node in draft.reads.get(root, ()):
        path, called = _below(draft, node)
        paths.add(path)
        escapes |= not called and (not path or path.count(".") + 1 < depth)
    for alias, path in draft.imported.items():
        if path.partition(".")[0] == root and (alias, path) != (root, root):
            paths.add(path.partition(".")[2])
            escapes = True
    spare = [name for name in draft.attributes if not name.startswith("__")] if escapes else []
    if root == "actions":
        paths, spare = paths | set(spare), []
    elif escapes:
        paths |= draft.script.words.intersection(job.servers)
    tree = draft.shim("tools", "tree")
    return f"{tree}({root!r}, '', {sorted(paths - {''})!r}, {spare!r})", escapes


def mark_calls(draft: Draft, *, escapes: bool) -> None:
    tools = uses_tools(draft)
    for call in draft.nodes["call"] if tools or "_tc_later" in draft.reads else ():
        if draft.is_hook(call, "_tc_later"):
            # Monty cannot pass a builtin's method, so `_tc_later(x.pop)` must become `(x.pop)`.
            is_callee = draft.call_of(call) is not None
            kept = draft.shim("tools", "later") if tools and not is_callee else ""
            draft.replace(field(call, "function"), kept)
        elif tools:
            _mark(draft, call, escapes)


def _mark(draft: Draft, call: Node, escapes: bool) -> None:
    callee = draft.callee(call)
    mode = _BLOCK if callee == field(call, "function") else _LATER
    if draft.path(callee) in ("paginate", "toolcell.paginate") and mode == _BLOCK:
        if is_stepped(draft, call):
            mode = _LAZY
        elif not is_read_whole(draft, call) and draft.script.words & _STOPS_EARLY:
            draft.differs(call, "paginate reads every page at once unless it heads a for loop")
    site = f"{None if draft.is_skill else line_of(call)}, {mode})"
    if callee.type == "attribute":
        owner = field(callee, "object")
        is_super = owner.type == "call" and draft.path(draft.callee(owner)) == "super"
        is_module = draft.path(owner).partition(".")[0] in BUNDLED
        if is_ours(draft, callee) or (escapes and not is_super and not is_module):
            name = draft.text(field(callee, "attribute"))
            draft.wrap(owner, f"{draft.shim('tools', 'on')}(", f", {name!r}, {site}")
    elif callee.type != "identifier" or _may_be_tool(draft, draft.text(callee)):
        draft.wrap(callee, f"{draft.shim('tools', 'at')}(", f", {site}")


def _may_be_tool(draft: Draft, name: str) -> bool:
    if name in draft.variables or name in draft.given or name in _HELPERS:
        return True
    return draft.imported.get(name, "").partition(".")[0] in OURS
