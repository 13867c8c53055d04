"""Which parameter takes an argument, and which function a `return` leaves, where certain."""

from tree_sitter import Node

from toolcell.script.syntax import parts, text_of

_HANDLERS = frozenset({"try_statement", "with_statement"})
_SPLATS = frozenset({"dictionary_splat", "list_splat"})
_NAMED = frozenset({"default_parameter", "typed_default_parameter", "typed_parameter"})
_MAX_CLIMB = 50


def is_parameter(name: Node, parents: dict[int, Node]) -> bool:
    """Whether an identifier declares a parameter of a `def`."""
    parent = parents[name.id]
    if parent.type == "list_splat_pattern":
        name, parent = parent, parents[parent.id]
    if parent.type in _NAMED and parent.named_children[0] == name:
        parent = parents[parent.id]
    return parent.type == "parameters"


def receiver(function: Node, arguments: Node, argument: Node, data: bytes) -> Node | None:
    """The parameter that takes an argument: a name, or the pattern `*name`."""
    declared = function.child_by_field_name("parameters")
    parameters = [
        node.named_children[0] if node.type in _NAMED else node
        for node in (parts(declared) if declared else ())
    ]
    if argument.type == "keyword_argument":
        keyword = text_of(argument.named_children[0], data)
        kinds = [node.type for node in parameters]
        start = kinds.index("positional_separator") if "positional_separator" in kinds else 0
        return next((node for node in parameters[start:] if text_of(node, data) == keyword), None)
    given = parts(arguments) if arguments.type == "argument_list" else [argument]
    before = given[: given.index(argument)]
    known = next((n for n, node in enumerate(before) if node.type in _SPLATS), None)
    is_placed = known is None and argument.type not in _SPLATS
    least = len(before) if known is None else known
    parameters = [node for node in parameters if node.type != "positional_separator"]
    for index, parameter in enumerate(parameters[: least + 1]):
        if parameter.type == "list_splat_pattern":
            return parameter
        if parameter.type != "identifier":
            break
        if index == least and is_placed:
            return parameter
    return None


def returner(statement: Node, parents: dict[int, Node], data: bytes) -> Node | None:
    """The plain function that a `return` leaves, if nothing in it would see a failure there."""
    node: Node | None = statement
    for _ in range(_MAX_CLIMB):
        if node is None or node.type in _HANDLERS:
            break
        if node.type == "function_definition":
            yields = data.find(b"yield", node.start_byte, node.end_byte) >= 0
            return None if yields or node.children[0].type == "async" else node
        node = parents.get(node.id)
    return None
