"""A skill's annotations as JSON Schema, and its literals as JSON values."""

import codecs
import math
import re
from typing import Any

from tree_sitter import Node

from toolcell.script.syntax import line_of, parse, parts, plain_string, text_of

MAX_DEPTH = 32
"""Of one annotation or literal. It bounds the only recursion over a tree."""

_TYPES = {
    "None": "null",
    "bool": "boolean",
    "dict": "object",
    "Dict": "object",
    "Mapping": "object",
    "float": "number",
    "int": "integer",
    "list": "array",
    "List": "array",
    "Sequence": "array",
    "str": "string",
}
_CONSTANTS = {"true": True, "false": False, "none": None}
_MODULE = re.compile(r"^(?:typing|collections\.abc)\.")
_SUPPORTED = "str, int, float, bool, list, dict, Literal, Any, None or a union of them"


class Unreadable(Exception):
    """A part of a skill that has no JSON form."""

    def __init__(self, node: Node | None, problem: str) -> None:
        super().__init__(problem)
        self.line = line_of(node) if node else None


def schema_of(node: Node, data: bytes, depth: int = 0) -> dict[str, Any]:
    """Raises Unreadable."""
    depth = _deeper(node, depth)
    inner = parts(node)
    operator = node.child_by_field_name("operator")
    if node.type in ("type", "parenthesized_expression"):
        return schema_of(inner[0], data, depth)
    if node.type == "union_type" or (operator and operator.type == "|"):
        return _union([schema_of(part, data, depth) for part in inner])
    if quoted := plain_string(node, data):
        return _unquoted(node, quoted.strip(), depth)
    head, arguments = node, []
    if node.type == "generic_type":
        head, arguments = inner[0], parts(inner[1])
    elif node.type == "subscript":
        head, *arguments = inner
    name = _MODULE.sub("", text_of(head, data))
    kind = _TYPES.get(name)
    if not arguments and (kind or name in ("Any", "object")):
        return {"type": kind} if kind else {}
    if name == "Literal" and arguments:
        return {"enum": [literal(argument, data, depth) for argument in arguments]}
    if kind in ("array", "object") or name in ("Optional", "Union"):
        schemas = [schema_of(argument, data, depth) for argument in arguments]
        if name == "Union" and schemas:
            return _union(schemas)
        if name == "Optional" and len(schemas) == 1:
            return _union([*schemas, {"type": "null"}])
        if kind == "array" and len(schemas) == 1:
            return {"type": kind, "items": schemas[0]}
        if kind == "object" and len(schemas) == 2:
            if schemas[0] not in ({}, {"type": "string"}):
                raise Unreadable(node, "inputs are JSON, so a dict's keys must be `str`")
            return (
                {"type": kind, "additionalProperties": schemas[1]} if schemas[1] else {"type": kind}
            )
    raise Unreadable(node, f"type `{_shown(node, data)}` is not JSON; use {_SUPPORTED}")


def _unquoted(node: Node, text: str, depth: int) -> dict[str, Any]:
    root = parse(text).root_node
    if root.has_error or root.child_count != 1 or root.children[0].named_child_count != 1:
        raise Unreadable(node, f"the quoted type is not one of {_SUPPORTED}")
    try:
        return schema_of(root.children[0].named_children[0], text.encode(), depth)
    except Unreadable as error:
        raise Unreadable(node, str(error)) from error


def _union(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    options = [option for schema in schemas for option in schema.get("anyOf", [schema])]
    return {} if {} in options else {"anyOf": options}


def literal(node: Node, data: bytes, depth: int = 0) -> Any:
    """Raises Unreadable."""
    depth = _deeper(node, depth)
    kind, inner = node.type, parts(node)
    try:
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if kind in ("type", "parenthesized_expression"):
            return literal(inner[0], data, depth)
        if kind in ("integer", "float", "unary_operator"):
            text = "".join(text_of(node, data).split())
            if (inner[0] if inner else node).type == "integer":
                return int(text, 0)
            if (inner[0] if inner else node).type == "float" and math.isfinite(float(text)):
                return float(text)
        if kind == "string":
            return _string(inner, data)
        if kind == "concatenated_string":
            return "".join(literal(part, data, depth) for part in inner)
        if kind in ("list", "tuple"):
            return [literal(item, data, depth) for item in inner]
        if kind == "dictionary" and all(pair.type == "pair" for pair in inner):
            pairs = [[literal(part, data, depth) for part in parts(pair)] for pair in inner]
            if all(isinstance(key, str) for key, _ in pairs):
                return dict(map(tuple, pairs))
    except ValueError:
        pass
    raise Unreadable(node, f"`{_shown(node, data)}` must be a literal that JSON can hold")


def _string(inner: list[Node], data: bytes) -> str:
    prefix = text_of(inner[0], data).rstrip("\"'").lower()
    if prefix not in ("", "r", "u"):
        raise ValueError(prefix)
    end = inner[0].end_byte
    pieces = []
    for content in inner[1:-1] if prefix != "r" else ():
        for escape in content.named_children:
            pieces.append(data[end : escape.start_byte].decode())
            pieces.append(codecs.decode(text_of(escape, data), "unicode_escape"))
            end = escape.end_byte
    quote = len(text_of(inner[0], data)) - len(prefix)
    value = "".join(pieces) + data[end : inner[-1].end_byte - quote].decode()
    # Raises for a lone surrogate, which no response could carry.
    value.encode()
    return value


def fits(value: Any, schema: dict[str, Any]) -> bool:
    """Whether a default is valid for its parameter's schema."""
    import jsonschema_rs

    return jsonschema_rs.is_valid(schema, value)


def _deeper(node: Node, depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise Unreadable(node, f"a type or default is nested more than {MAX_DEPTH} deep")
    return depth + 1


def _shown(node: Node, data: bytes) -> str:
    return " ".join(text_of(node, data).split())[:60]
