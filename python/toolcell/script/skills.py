"""Loads a folder of reviewed scripts. A skill is read, and never run, on the host."""

import inspect
import keyword
from pathlib import Path
from typing import Any

from tree_sitter import Node

from toolcell.contract import MAX_SCRIPT, Skill
from toolcell.script.annotations import Unreadable, fits, literal, schema_of
from toolcell.script.syntax import TooComplex, parse, parts, text_of


class SkillError(Exception):
    """A skill that cannot be loaded."""

    def __init__(self, file: Path, line: int | None, problem: str) -> None:
        super().__init__(f"{file}:{line}: {problem}" if line else f"{file}: {problem}")
        self.file = file
        self.line = line
        self.problem = problem


def load_skills(folder: Path) -> tuple[Skill, ...]:
    """Each `NAME.py` in `folder`, by name, less those starting with `_` or `.`.

    Raises SkillError.
    """
    try:
        files = sorted(folder.iterdir())
    except OSError as error:
        raise SkillError(folder, None, f"cannot read the folder: {error.strerror}") from error
    return tuple(
        _load(file) for file in files if file.suffix.lower() == ".py" and file.name[0] not in "_."
    )


def _load(file: Path) -> Skill:
    if not file.stem.isidentifier() or keyword.iskeyword(file.stem):
        raise SkillError(file, None, "the file's name must be a Python name, like `late_orders.py`")
    try:
        if file.stat().st_size > MAX_SCRIPT:
            raise SkillError(file, None, f"the file is over {MAX_SCRIPT // 1024} KiB")
        return _read(file.stem, file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SkillError(file, None, f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SkillError(file, None, "the file is not UTF-8; save it as UTF-8") from error
    except TooComplex as error:
        raise SkillError(file, None, str(error)) from error
    except Unreadable as error:
        raise SkillError(file, error.line, str(error)) from error


def _read(name: str, source: str) -> Skill:
    if "\0" in source:
        raise Unreadable(None, "the file holds NUL bytes; save it as UTF-8")
    data = source.encode()
    root = parse(source).root_node
    if root.has_error:
        raise Unreadable(_first_error(root), "invalid syntax")
    function = _function(root, name, data)
    returns = function.child_by_field_name("return_type")
    return Skill(
        name=name,
        description=_docstring(function, name, data),
        input_schema=_inputs(function, data),
        returns=" ".join(text_of(returns, data).split()) if returns else None,
        source=source,
    )


def _first_error(node: Node) -> Node:
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    return node


def _function(root: Node, name: str, data: bytes) -> Node:
    for statement in reversed(parts(root)):
        node = statement.child_by_field_name("definition") or statement
        if node.type == "function_definition" and text_of(node.named_children[0], data) == name:
            return node
    raise Unreadable(None, f"the file must define `def {name}(...)` at its top level")


def _docstring(function: Node, name: str, data: bytes) -> str:
    body = function.child_by_field_name("body")
    for statement in parts(body)[:1] if body else ():
        first = parts(statement)[0] if statement.type == "expression_statement" else statement
        if first.type in ("string", "concatenated_string"):
            value = literal(first, data)
            if value.strip():
                return inspect.cleandoc(value).strip()
    raise Unreadable(function, f"`{name}` needs a docstring: it is what a model reads")


def _inputs(function: Node, data: bytes) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    required = []
    parameters = function.child_by_field_name("parameters")
    for parameter in parts(parameters) if parameters else ():
        if parameter.type == "keyword_separator":
            continue
        first = parameter.named_children[0] if parameter.named_child_count else parameter
        if first.type != "identifier" or parameter.type.endswith("splat_pattern"):
            raise Unreadable(
                parameter,
                "inputs are passed by name, so `*args`, `**kwargs` and `/` cannot be used",
            )
        name = text_of(first, data)
        annotation = parameter.child_by_field_name("type")
        if annotation is None:
            raise Unreadable(parameter, f"parameter `{name}` needs a type, like `{name}: str`")
        if name in properties:
            raise Unreadable(parameter, f"parameter `{name}` appears twice")
        schema = properties[name] = schema_of(annotation, data)
        if default := parameter.child_by_field_name("value"):
            value = literal(default, data)
            if not fits(value, schema):
                advice = "; add `| None`" if value is None else ""
                raise Unreadable(default, f"the default of `{name}` does not fit its type{advice}")
            schema["default"] = value
        else:
            required.append(name)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }
