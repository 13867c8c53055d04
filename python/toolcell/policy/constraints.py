"""A JSON Schema for one argument: checked when the policy loads, applied to each call."""

import json
import math
from collections.abc import Iterator
from typing import Any

from toolcell.policy.errors import BadConfig, Key, dotted, suggest

_KEYWORDS_BY_TYPE = {
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "string": "minLength maxLength pattern format",
    "array": "items prefixItems contains minContains maxContains minItems maxItems uniqueItems "
    "unevaluatedItems",
    "object": "properties patternProperties additionalProperties propertyNames required "
    "minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
_TYPE_OF = {word: kind for kind, words in _KEYWORDS_BY_TYPE.items() for word in words.split()}
_COMBINATORS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
_ANNOTATIONS = {"title", "description", "examples", "$comment"}
_KEYWORDS = {"type", "enum", "const", "$ref", "$defs", *_TYPE_OF, *_COMBINATORS, *_ANNOTATIONS}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs"}
_CHILD_KEYWORDS = {"items", "prefixItems", "contains", "properties", "patternProperties"}
_CHILD_KEYWORDS |= {"additionalProperties", "unevaluatedItems", "unevaluatedProperties"}
_HAS_SUBSCHEMAS = _COMBINATORS | _SCHEMA_MAPS | _CHILD_KEYWORDS | {"propertyNames"}


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside `value` that is not a list or a dict."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
        else:
            yield item


def require_json(value: Any, key: Key) -> None:
    """Refuse the TOML values that JSON lacks: dates, times, nan and inf."""
    for leaf in leaves(value):
        if not isinstance(leaf, str | int | float):
            raise BadConfig(key, "JSON has no dates or times; put the value in quotes")
        if isinstance(leaf, float) and not math.isfinite(leaf):
            raise BadConfig(key, "JSON has no nan or inf")


def _lint(schema: dict[str, Any], key: Key, *, needs_type: bool) -> None:
    """Refuse what JSON Schema would ignore in silence, leaving the argument unconstrained."""
    stated = schema.get("type", [])
    kinds = stated if isinstance(stated, list) else [stated]
    kinds = ["number" if kind == "integer" else kind for kind in kinds]
    for word, value in schema.items():
        if word not in _KEYWORDS:
            raise BadConfig((*key, word), f"unknown JSON Schema keyword{suggest(word, _KEYWORDS)}")
        if word in _TYPE_OF and _TYPE_OF[word] not in kinds:
            if kinds:
                raise BadConfig((*key, word), f'has no effect unless type is "{_TYPE_OF[word]}"')
            if needs_type and not schema.keys() & {"enum", "const"}:
                raise BadConfig(key, f"needs type, or a value of another type would pass {word}")
        if word not in _HAS_SUBSCHEMAS:
            continue
        inner: list[tuple[Key, Any]] = [((), value)]
        if isinstance(value, list):
            inner = [((index,), each) for index, each in enumerate(value)]
        elif word in _SCHEMA_MAPS and isinstance(value, dict):
            inner = [((name,), each) for name, each in value.items()]
        for step, each in inner:
            if isinstance(each, dict):
                _lint(each, (*key, word, *step), needs_type=word in _CHILD_KEYWORDS)


def _fits_64_bits(leaf: Any) -> bool:
    # A server that wraps or rounds a wider number would act on another value than was checked.
    if isinstance(leaf, int | float):
        return -(2**63) <= leaf < 2**63
    return True


def _invalid_schema(error: ValueError, key: Key) -> BadConfig:
    place: Key = tuple(getattr(error, "instance_path", ()))
    problem = str(error).partition("\n")[0].partition(". Adjust")[0][:200]
    if place[-1:] == ("pattern",):
        problem += "; lookaround and backreferences are not supported"
    elif place[-1:] == ("type",):
        problem = "expected string, number, integer, boolean, array, object or null"
    return BadConfig((*key, *place), f"is not valid JSON Schema: {problem}")


def check_shape(schema: dict[str, Any], key: Key) -> None:
    """Check the schema that a policy declares for a tool's result. Raises BadConfig."""
    import jsonschema_rs

    require_json(schema, key)
    if not schema.keys() & {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}:
        raise BadConfig(key, 'needs type, as in { type = "object", properties = { ... } }')
    try:
        jsonschema_rs.Draft202012Validator(schema, offline=True)
    except ValueError as error:
        raise _invalid_schema(error, key) from None


class Constraint:
    """What one argument must be. Raises BadConfig if the schema is invalid or too loose."""

    def __init__(self, argument: str, schema: dict[str, Any], key: Key) -> None:
        import jsonschema_rs

        self.argument = argument
        self.schema = schema
        self.label = dotted(key)
        require_json(schema, key)
        if not schema.keys() & {"type", "enum", "const"}:
            _lint(schema, key, needs_type=False)
            raise BadConfig(key, "needs type, enum or const")
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                schema,
                offline=True,
                validate_formats=True,
                ignore_unknown_formats=False,
                pattern_options=jsonschema_rs.RegexOptions(),
            )
        except ValueError as error:
            raise _invalid_schema(error, key) from None
        _lint(schema, key, needs_type=True)

    def problem(self, value: Any) -> str | None:
        """The rule that `value` breaks, or None. The message never quotes the value."""
        if not all(map(_fits_64_bits, leaves(value))):
            return "numbers must be finite and fit in 64 bits"
        try:
            self._validator.validate(value)
        except ValueError as error:
            path = getattr(error, "schema_path", None)
            return self._describe_rule(path) if path else "must be a JSON value"
        return None

    def _describe_rule(self, path: list[str | int]) -> str:
        wanted: Any = self.schema
        try:
            for step in path:
                wanted = wanted[step]
        except (LookupError, TypeError):
            return f"must satisfy {dotted(tuple(path))}"
        text = json.dumps(wanted, ensure_ascii=False)
        return f"must satisfy {dotted(tuple(path))} = {text[:200]}{'...' * (len(text) > 200)}"


class Pattern:
    """A regular expression that takes linear time on any text. Raises BadConfig."""

    def __init__(self, pattern: str, key: Key) -> None:
        import jsonschema_rs

        try:
            self.search = jsonschema_rs.Draft202012Validator(
                {"pattern": pattern}, pattern_options=jsonschema_rs.RegexOptions()
            ).is_valid
        except ValueError:
            problem = "is not a regular expression; lookaround and backreferences are not supported"
            raise BadConfig(key, problem) from None
        if self.search(""):
            raise BadConfig(key, "matches an empty text, so replies that are fine would raise")


def error_patterns(pattern: str | None, table: Key) -> tuple[Pattern, ...]:
    return () if pattern is None else (Pattern(pattern, (*table, "error_pattern")),)
