"""JSON Schema checks that fetch nothing, end quickly, and never quote the value.

A validator cannot be interrupted, and `$ref`, `allOf` and counted repeats let a few hundred bytes
of schema ask for years of work. So `SchemaCost` bounds the work before a check starts.
"""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from msgspec import Struct

from toolcell.catalog.names import plain, quoted

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

MAX_DEPTH = 64
MAX_NODES = 20_000
MAX_BREADTH = 2_000
MAX_PATTERNS = 100

Schema = dict[str, Any]

_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_IN_PLACE_BY_NAME = ("dependentSchemas", "dependencies")
_ON_ITEMS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
_ON_VALUES = ("additionalProperties", "unevaluatedProperties")
_COUNT = re.compile(r"(\)?)\{(?:\d{0,9},)?(\d{1,9}),?\}")

_CHECK_STEPS = 100_000
_EXPLAIN_STEPS = 2_000
_PATTERN_BYTES = 512 * 1024
_DRAFTS = ("draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12")
_KNOWN = {f"{s}://json-schema.org/{d}/schema" for d in _DRAFTS for s in ("http", "https")}
_MESSAGES = {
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
_JSON_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}


class BadSchema(Exception):
    """A JSON Schema is malformed, refers outside itself, or is past a limit."""


def resolve_ref(root: Schema, reference: object) -> object:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or reference[:2] not in ("#", "#/") or len(reference) > 1000:
        return None
    node: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def object_at(node: Schema, key: str) -> Schema:
    """The object under `key`, or an empty one."""
    value = node.get(key)
    return value if isinstance(value, dict) else {}


def _values_at(node: Schema, keys: tuple[str, ...]) -> Iterator[object]:
    for key in keys:
        if key in node:
            yield from node[key] if isinstance(node[key], list) else [node[key]]


def _pattern_states(pattern: str) -> int:
    """Roughly the size of a pattern's automaton, which bounds the work for each character."""
    counts = _COUNT.findall(pattern)
    groups = [max(int(count), 1) for group, count in counts if group][:20]
    flat = len(pattern) + sum(int(count) for _, count in counts)
    return min(flat * math.prod(groups), 20_000)


def _check_size(root: Schema) -> None:
    identity = "id" if "draft-04" in str(root.get("$schema")) else "$id"
    level: list[Any] = [root]
    nodes, has_ref, has_nested_id = 0, False, False
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for node in level:
            if isinstance(node, dict | list):
                nodes += len(node)
                if nodes > MAX_NODES:
                    raise BadSchema(f"the schema has more than {MAX_NODES:,} values")
                below += node.values() if isinstance(node, dict) else node
            if isinstance(node, dict):
                has_ref |= isinstance(node.get("$ref"), str)
                has_nested_id |= node is not root and isinstance(node.get(identity), str)
        level = below
    if level:
        raise BadSchema(f"the schema is nested more than {MAX_DEPTH} deep")
    if has_ref and has_nested_id:
        raise BadSchema(f"$ref is not supported together with a nested {identity}")


class _Subschema(Struct, eq=False):
    """One subschema, with the subschemas that it applies and what it costs by itself."""

    in_place: list["_Subschema"] = []
    items: list["_Subschema"] = []
    keys: list["_Subschema"] = []
    values: list["_Subschema"] = []
    named: dict[str, "_Subschema"] = {}
    weight: int = 1
    repeats: int = 1
    states: int = 0


class SchemaCost:
    """Bounds the work of a check. Raises BadSchema if no value could be checked cheaply."""

    def __init__(self, root: Schema) -> None:
        _check_size(root)
        self.has_alternatives = False
        """Whether explaining a failure may mean collecting every error of every alternative."""
        self._schema = root
        self._patterns: set[str] = set()
        self._nodes: dict[int, _Subschema] = {}
        self._unread: list[Schema] = []
        self._root = self._node(root)
        while self._unread:
            self._read(self._unread.pop())
        if len(self._patterns) > MAX_PATTERNS:
            raise BadSchema(f"the schema has more than {MAX_PATTERNS} patterns")
        breadths: dict[_Subschema, int] = {}
        for node in self._nodes.values():
            _breadth(node, breadths, 0)
        self.always_cheap = _max_cost(self._root, {}, 0) <= 64
        """Whether so few rules apply to any part of a value that no estimate is needed."""

    def _node(self, schema: object) -> _Subschema:
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = _Subschema()
            if isinstance(schema, dict):
                self._unread.append(schema)
        return self._nodes[id(schema)]

    def _pattern(self, pattern: str) -> _Subschema:
        self._patterns.add(pattern)
        return _Subschema(states=_pattern_states(pattern))

    def _read(self, schema: Schema) -> None:
        node = self._nodes[id(schema)]
        in_place = [*_values_at(schema, _IN_PLACE)]
        in_place += [sub for key in _IN_PLACE_BY_NAME for sub in object_at(schema, key).values()]
        if "$dynamicRef" in schema or "$recursiveRef" in schema:
            raise BadSchema("$dynamicRef and $recursiveRef are not supported")
        if "$ref" in schema:
            target = resolve_ref(self._schema, schema["$ref"])
            if not isinstance(target, dict | bool):
                where = quoted(str(schema["$ref"]))
                raise BadSchema(f"$ref {where} is not a '#/...' pointer into this schema")
            in_place.append(target)
        patterned = object_at(schema, "patternProperties")
        node.in_place = [self._node(sub) for sub in in_place]
        node.items = [self._node(sub) for sub in _values_at(schema, _ON_ITEMS)]
        node.values = [
            self._node(sub) for sub in (*_values_at(schema, _ON_VALUES), *patterned.values())
        ]
        node.keys = [self._node(sub) for sub in _values_at(schema, ("propertyNames",))]
        node.keys += map(self._pattern, patterned)
        node.named = {key: self._node(sub) for key, sub in object_at(schema, "properties").items()}
        if isinstance(schema.get("pattern"), str):
            node.states = self._pattern(schema["pattern"]).states
        listed = [*_values_at(schema, ("enum", "required")), *node.named]
        dependent = object_at(schema, "dependentRequired")
        listed += _values_at(dependent, tuple(dependent))
        node.weight = 1 + len(listed) // 32
        if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            node.repeats = 3  # these evaluate the sibling keywords again
        self.has_alternatives |= "anyOf" in schema or "oneOf" in schema

    def within(self, value: object, steps: int) -> bool:
        """Whether checking `value` takes at most about `steps` steps, which also bound this."""
        todo = [(self._root, value, 1)]
        while todo:
            node, value, times = todo.pop()
            times *= node.repeats
            before = len(todo)
            steps -= times * node.weight
            todo += [(sub, value, times) for sub in node.in_place]
            if isinstance(value, str):
                steps -= times * len(value) * (node.states + 1) // 200
            elif isinstance(value, list | dict):
                each = len(node.items if isinstance(value, list) else node.values + node.keys)
                steps -= times * len(value) // 8
                if len(value) * each > steps:
                    return False
                if isinstance(value, list):
                    todo += [(sub, item, times) for sub in node.items for item in value]
                else:
                    todo += [(sub, key, times) for sub in node.keys for key in value]
                    todo += [(sub, item, times) for sub in node.values for item in value.values()]
                    todo += [(sub, value[k], times) for k, sub in node.named.items() if k in value]
            if len(todo) - before > steps:
                return False
        return True


def _breadth(node: _Subschema, known: dict[_Subschema, int], depth: int) -> int:
    """How many subschemas apply to one value, without looking inside it."""
    if node not in known:
        if depth > MAX_DEPTH:
            raise BadSchema("the schema's $refs loop, or form too long a chain")
        known[node] = node.repeats * (1 + sum(_breadth(n, known, depth + 1) for n in node.in_place))
        if known[node] > MAX_BREADTH:
            raise BadSchema(f"the schema applies more than {MAX_BREADTH:,} rules to one value")
    return known[node]


def _max_cost(node: _Subschema, known: dict[_Subschema, float], depth: int) -> float:
    """The most work that can fall on any one part of a value. Infinite under recursion."""
    if node not in known:
        known[node] = math.inf
        if depth <= MAX_DEPTH:
            every = (*node.in_place, *node.items, *node.keys, *node.values)
            shared = sum(_max_cost(sub, known, depth + 1) for sub in every)
            named = max(
                (_max_cost(sub, known, depth + 1) for sub in node.named.values()), default=0
            )
            known[node] = node.repeats * (node.weight + node.states / 4 + shared + named)
    return known[node]


class SchemaChecker:
    """A compiled schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        # Imported here because it takes tens of milliseconds, and many runs call no tool.
        import jsonschema_rs

        self._cost = SchemaCost(schema)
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

    def can_check(self, value: object) -> bool:
        """Whether `value` can be checked within the limit on work."""
        return self._cost.always_cheap or self._cost.within(value, _CHECK_STEPS)

    def problem(self, value: object) -> str | None:
        """Where `value` breaks which rule, or None. A value too costly to check is refused."""
        if not self.can_check(value):
            return "$ is too costly to check against this schema"
        try:
            if self._validator.is_valid(value):
                return None
            if not self._cost.has_alternatives or self._cost.within(value, _EXPLAIN_STEPS):
                self._validator.validate(value)
        except self._invalid as error:
            return _explain(error)
        except ValueError:
            return "$ is not plain JSON with well-formed text"
        return "$ does not match the schema"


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
    rule, details = error.kind.name, error.kind.as_dict()
    if types or rule == "type":
        wanted = " or ".join(dict.fromkeys(types or details["types"]))
        problem = f"must be {wanted}, not {_JSON_TYPE_NAMES.get(type(error.instance), 'number')}"
    elif rule in _MESSAGES and details:
        problem = _MESSAGES[rule].format(plain(repr(next(iter(details.values()))), 160))
    else:
        problem = "is not allowed" if rule == "falseSchema" else f"breaks the rule {rule}"
    return f"{_path(error.instance_path)} {problem}"
