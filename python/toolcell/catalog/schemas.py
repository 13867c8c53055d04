"""JSON Schema checks that fetch nothing, end quickly, and never quote the value."""

from typing import TYPE_CHECKING, Any

from toolcell.catalog.effort import Effort
from toolcell.catalog.errors import BadSchema
from toolcell.catalog.text import plain, quoted

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

__all__ = ["BadSchema", "Checker", "compile_schema"]

_CHECK_STEPS = 100_000
_EXPLAIN_STEPS = 2_000
_PATTERN_BYTES = 512 * 1024
_DRAFTS = ("draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12")
_KNOWN = {f"{s}://json-schema.org/{d}/schema" for d in _DRAFTS for s in ("http", "https")}
_BOUNDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    "multipleOf": "must be a multiple of {}",
    "minLength": "must have at least {} characters",
    "maxLength": "must have at most {} characters",
    "minItems": "must have at least {} items",
    "maxItems": "must have at most {} items",
    "minProperties": "must have at least {} keys",
    "maxProperties": "must have at most {} keys",
    "pattern": "must match {}",
    "const": "must be {}",
    "enum": "must be one of {}",
    "required": "lacks the key {}",
    "additionalProperties": "has unexpected keys {}",
    "unevaluatedProperties": "has unexpected keys {}",
}
_PYTHON = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}


class Checker:
    """A compiled schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # Imported here because it takes tens of milliseconds, and many runs call no tool.
        import jsonschema_rs

        self._effort = Effort(schema)
        if "$schema" in schema and str(schema["$schema"]).rstrip("#") not in _KNOWN:
            schema = {key: value for key, value in schema.items() if key != "$schema"}
        self._invalid = jsonschema_rs.ValidationError
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                offline=True,
                validate_formats=False,
                mask="the value",
                pattern_options=jsonschema_rs.RegexOptions(size_limit=_PATTERN_BYTES),
            )
        except jsonschema_rs.ValidationError as error:
            problem = plain(error.message, 160)
            if "regex" in problem:
                problem = "the pattern is malformed, too large, or uses look-around or \\1"
            raise BadSchema(f"at {_path(error.instance_path)}: {problem}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise BadSchema(plain(str(error), 160)) from None

    def affords(self, value: object) -> bool:
        """Whether `value` can be checked within the limit on work."""
        return self._effort.light or self._effort.within(value, _CHECK_STEPS)

    def problem(self, value: object) -> str | None:
        """Where `value` breaks which rule, or None. What cannot be checked has a problem too."""
        if not self.affords(value):
            return "$ is too costly to check against this schema"
        try:
            if self._validator.is_valid(value):
                return None
            if not self._effort.branches or self._effort.within(value, _EXPLAIN_STEPS):
                self._validator.validate(value)
        except self._invalid as error:
            return _explain(error)
        except ValueError:
            return "$ is not plain JSON with well-formed text"
        return "$ does not match the schema"


def compile_schema(schema: dict[str, Any]) -> Checker:
    """Raises BadSchema."""
    return Checker(schema)


def _path(steps: list[str | int]) -> str:
    path = "$"
    for step in steps[:12]:
        if isinstance(step, int):
            path += f"[{step}]"
        else:
            path += f".{plain(step, 40)}" if step.isidentifier() else f"[{quoted(step, 40)}]"
    return path


def _explain(error: "ValidationError") -> str:
    types: list[str] = []
    while error.kind.name in ("anyOf", "oneOf") and not types:
        firsts = [branch[0] for branch in error.kind.as_dict().get("context", ()) if branch]
        # An alternative of another type altogether is not the one that the caller meant.
        meant = [
            first
            for first in firsts
            if first.kind.name != "type" or first.instance_path != error.instance_path
        ]
        if firsts and not meant:
            types = [name for first in firsts for name in first.kind.as_dict()["types"]]
        elif len(meant) == 1:
            error = meant[0]
        else:
            return f"{_path(error.instance_path)} must match one of its alternatives"
    rule, facts = error.kind.name, error.kind.as_dict()
    if types or rule == "type":
        wanted = " or ".join(dict.fromkeys(types or facts["types"]))
        problem = f"must be {wanted}, not {_PYTHON.get(type(error.instance), 'number')}"
    elif rule in _BOUNDS and facts:
        problem = _BOUNDS[rule].format(plain(repr(next(iter(facts.values()))), 160))
    else:
        problem = "is not allowed" if rule == "falseSchema" else f"breaks the rule {rule}"
    return f"{_path(error.instance_path)} {problem}"
