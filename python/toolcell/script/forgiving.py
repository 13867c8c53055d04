"""Rewrites the mistakes that have one meaning, where no handler of the script could catch them."""

import re
from collections.abc import Mapping

from tree_sitter import Node

from toolcell.script.flow import ResultFlow
from toolcell.script.handlers import HandledCode, caught_types
from toolcell.script.model import KeyRead, UnboundName
from toolcell.script.names import DICT_METHODS, STANDARD_NAMES, NameAnalysis
from toolcell.script.rewriting import Edit
from toolcell.script.syntax import NOT_PRIMARY, line_of, parts, text_of

_DATETIME_MODULE = frozenset({"UTC", "date", "datetime", "time", "timedelta", "timezone"})
_DATE_MAKERS = frozenset(
    {
        *("combine", "fromisocalendar", "fromisoformat", "fromordinal", "fromtimestamp", "max"),
        *("min", "now", "strftime", "strptime", "today", "utcfromtimestamp", "utcnow"),
    }
)
_CONSTANTS = frozenset({"false", "null", "true"})
_PROBES_NAMES = frozenset({"NameError", "globals", "locals"})
_TARGETS = frozenset(
    {"as_pattern_target", "delete_statement", "list_pattern", "list_splat_pattern"}
    | {"pattern_list", "tuple_pattern"}
)
_GROUPS = frozenset({"expression_list", "list", "parenthesized_expression", "tuple"})
_ASSIGNING = frozenset({"assignment", "augmented_assignment", "for_in_clause", "for_statement"})
_NAMESPACE = re.compile(r"actions|skills|mcp(\.\w+)?")
_MAX_CLIMB = 50
_MAX_NAMES = 50
_MAX_LINE = 300


def _reads(analysis: NameAnalysis, names: set[str]) -> dict[str, list[Node]]:
    """Where each name is evaluated. An annotation is not."""
    parents = analysis.index.parents
    annotations = bytearray(len(analysis.data))
    for node in analysis.index.of_type("import_from_statement", "import_statement", "type"):
        annotations[node.start_byte : node.end_byte] = b"\1" * (node.end_byte - node.start_byte)
    found: dict[str, list[Node]] = {}
    for node in analysis.index.nodes["identifier"]:
        if (name := text_of(node, analysis.data)) in names and not annotations[node.start_byte]:
            field = "attribute" if parents[node.id].type == "attribute" else "name"
            if node != parents[node.id].child_by_field_name(field):
                found.setdefault(name, []).append(node)
    return found


def _use(analysis: NameAnalysis, node: Node) -> str:
    """The member that is read from a name, `()` for a call of it, or "" for any other use."""
    parents = analysis.index.parents
    parent = parents[node.id]
    if parent.type == "list_splat":
        node, parent = parent, parents[parent.id]
    if parent.type == "attribute":
        return text_of(parent.named_children[-1], analysis.data)
    is_called = parent.type == "decorator" or node == parent.child_by_field_name("function")
    return "()" if is_called else ""


def _standard_meaning(name: str, uses: set[str]) -> str | None:
    """`date` or `time` may as well be a variable that the script forgot, so its uses must fit."""
    if name == "datetime" and uses & _DATETIME_MODULE:
        return "datetime"
    path = STANDARD_NAMES.get(name)
    if name in ("date", "datetime"):
        return path if uses - {""} and uses <= _DATE_MAKERS | {"", "()"} else None
    if path == name:
        return None if uses & {"", "()"} else path
    return path if uses != {""} or not name.islower() or name in _CONSTANTS or "_" in name else None


def find_unbound(
    analysis: NameAnalysis, words: frozenset[str], names: set[str]
) -> tuple[UnboundName, ...]:
    """Those of `names` that are read where a NameError would end the run."""
    if not words.isdisjoint(_PROBES_NAMES):
        return ()
    handled = HandledCode(analysis, words, "NameError")
    found = []
    for name, nodes in _reads(analysis, names).items():
        if not all(node in handled for node in nodes):
            uses = {_use(analysis, node) for node in nodes}
            found.append(UnboundName(name, frozenset(uses), _standard_meaning(name, uses)))
    return tuple(found[:_MAX_NAMES])


def datetime_edits(analysis: NameAnalysis, implied: Mapping[str, str]) -> list[Edit]:
    """Beside `datetime.timedelta`, which needs the module, `datetime.now` needs the class."""
    if implied.get("datetime") != "datetime":
        return []
    return [
        Edit(node.end_byte, -1, b".datetime")
        for node in _reads(analysis, {"datetime"}).get("datetime", ())
        if _use(analysis, node) in _DATE_MAKERS | {"()"}
    ]


def runtime_error_edits(analysis: NameAnalysis, words: frozenset[str]) -> list[Edit]:
    """`except RuntimeError` also catches a ToolError that nothing else would."""
    if "RuntimeError" in analysis.bindings or not analysis.is_ours("ToolError"):
        return []
    handled = HandledCode(analysis, words, "ToolDenied", "ToolError")
    edits = []
    for statement in analysis.index.nodes["try_statement"]:
        clauses = [node for node in parts(statement) if node.type == "except_clause"]
        for clause in [] if statement.children[0] in handled else reversed(clauses):
            if handled.catches(clause):
                break
            types = caught_types(clause)
            for node in types:
                if text_of(node, analysis.data) != "RuntimeError":
                    continue
                if len(types) > 1 or analysis.index.parents[node.id].type == "tuple":
                    edits.append(Edit(node.end_byte, 0, b", ToolError"))
                else:
                    edits += [
                        Edit(node.start_byte, 1, b"("),
                        Edit(node.end_byte, 0, b", ToolError)"),
                    ]
    return edits


def _is_stored(analysis: NameAnalysis, node: Node) -> bool:
    for _ in range(_MAX_CLIMB):
        parent = analysis.index.parents[node.id]
        if parent.type not in _GROUPS:
            is_left = parent.type in _ASSIGNING and node == parent.named_children[0]
            return is_left or parent.type in _TARGETS
        node = parent
    return True


def _probes(analysis: NameAnalysis, results: ResultFlow) -> bool:
    """Whether `hasattr`, or `getattr` with a default, asks about a result."""
    for call in analysis.calls:
        name = analysis.meaning(call.named_children[0])
        if name in ("getattr", "hasattr") and (given := parts(call.named_children[-1])):
            is_tool = _NAMESPACE.fullmatch(analysis.meaning(given[0]) or "")
            if given[0] in results and not is_tool and (name == "hasattr" or len(given) > 2):
                return True
    return False


def _is_callback(analysis: NameAnalysis, node: Node) -> bool:
    """Whether this is a `key=` argument, or the function of `map` or `filter`."""
    parent = analysis.index.parents[node.id]
    if parent.type == "keyword_argument":
        return text_of(parent.children[0], analysis.data) == "key"
    if parent.type != "argument_list" or node != parent.named_children[0]:
        return False
    callee = analysis.index.parents[parent.id].named_children[0]
    return analysis.meaning(callee) in ("filter", "map")


def field_edits(
    root: Node, analysis: NameAnalysis, words: frozenset[str], attributes: list[Node]
) -> tuple[list[Edit], tuple[KeyRead, ...]]:
    """Edits for `result.key`, and the reads of a dict's method that may have meant a key.

    All reads are rewritten or none. Else one that is left could skip rows in silence, in a script
    that no longer fails.
    """
    data, results = analysis.data, ResultFlow(root, analysis)
    reads: list[Node] = []
    methods: list[Node] = []
    for node in attributes:
        if node.named_children[0] in results and not _is_stored(analysis, node):
            if text_of(node.named_children[-1], data) not in DICT_METHODS:
                reads.append(node)
            elif not _is_callback(analysis, node):
                methods.append(node)
    key_reads = tuple(_key_read(node, data) for node in methods[:_MAX_NAMES])
    handled = HandledCode(analysis, words, "AttributeError")
    if any(node in handled for node in reads) or (reads and _probes(analysis, results)):
        return [], key_reads
    edits = []
    for node in reads:
        owner, name = node.named_children[0], text_of(node.named_children[-1], data)
        start, end = owner.start_byte, owner.end_byte
        # The parser binds the star of `[*a.b]` to `a`.
        while data[start] in b"* ":
            start += 1
        if name.isascii() and not NOT_PRIMARY.match(data, start):
            gap = b" " if data[start - 1 : start].isalpha() else b""
            edits.append(Edit(start, len(data) - end + 1, gap + b"_tc_fields("))
            edits.append(Edit(end, 0, f", {name!r})".encode()))
    return edits, key_reads


def _key_read(node: Node, data: bytes) -> KeyRead:
    label = node.named_children[-1]
    name, dot = text_of(label, data), node.children[1].start_byte
    before = data[data.rfind(b"\n", 0, dot) + 1 : dot]
    after = data[label.end_byte : label.end_byte + _MAX_LINE + 1].partition(b"\n")[0]
    if len(before) + len(after) > _MAX_LINE:
        # A cut could fall inside a secret, and the record hides only whole ones.
        before = after = b"..."
    fixed = b'%b["%b"]%b' % (before, name.encode(), after)
    return KeyRead(name, line_of(label), fixed.decode(errors="ignore").strip())
