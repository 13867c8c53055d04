"""A JSON Schema read as a small Python type, however large or malformed the schema is."""

from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from toolcell.catalog.names import quoted
from toolcell.catalog.schemas import Schema, object_at, resolve_ref

_MAX_DEPTH = 10
_MAX_FIELDS = 60
_MAX_CHOICES = 100
_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_FORMATS = {"date": "YYYY-MM-DD", "date-time": "ISO time", "uuid": "uuid", "uri": "URL"}


class Field(Struct, frozen=True):
    """A key of an object."""

    name: str
    type: "Type"
    required: bool
    description: str = ""


class Type(Struct, frozen=True):
    """A type. `text` is a scalar's name or a literal; `parts` are its items or alternatives."""

    kind: Literal["any", "scalar", "literal", "list", "dict", "union"]
    text: str = ""
    parts: tuple["Type", ...] = ()
    fields: tuple[Field, ...] = ()
    format: str = ""
    partial: bool = False
    """Whether there are keys beyond `fields`."""

    @property
    def options(self) -> tuple["Type", ...]:
        """The alternatives of a union, or else this type."""
        return self.parts if self.kind == "union" else (self,)

    @property
    def takes_none(self) -> bool:
        return any(option.kind == "any" or option.text == "None" for option in self.options)

    @property
    def takes_dict(self) -> bool:
        return any(option.kind in ("any", "dict") for option in self.options)


ANY = Type("any")
NONE = Type("scalar", "None")


def flatten(root: Schema, schema: object) -> Schema:
    """`schema` with its `$ref` and `allOf` merged in. For showing and naming, not for checking."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" not in schema and "allOf" not in schema:
        return schema
    parts: dict[int, Schema] = {}
    todo: list[object] = [schema]
    while todo and len(parts) < 32:
        part = todo.pop()
        if isinstance(part, dict) and id(part) not in parts:
            parts[id(part)] = part
            todo += [*_listed(part, "allOf")[:32][::-1], resolve_ref(root, part.get("$ref"))]
    merged: Schema = {}
    properties: Schema = {}
    required: list[Any] = []
    for part in parts.values():
        merged = dict(islice(part.items(), 64)) | merged
        for name, value in islice(object_at(part, "properties").items(), 2000):
            properties.setdefault(name, value)
        required += _listed(part, "required")[:2000]
    merged.pop("$ref", None)
    merged.pop("allOf", None)
    return merged | {"properties": properties, "required": required} if properties else merged


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def required_names(schema: Schema) -> set[str]:
    """The keys that an object must have."""
    return {name for name in _listed(schema, "required")[:2000] if isinstance(name, str)}


def description_of(schema: Schema) -> str:
    """A schema's description, or nothing."""
    text = schema.get("description")
    return text if isinstance(text, str) else ""


def literal(value: object) -> str | None:
    """Python source for a short scalar."""
    if isinstance(value, str):
        return repr(value) if len(value) <= 80 else None
    if value is None or (isinstance(value, int | float) and abs(value) < 1e30):
        return repr(value)
    return None


def _union(options: list[Type]) -> Type:
    flat = list(dict.fromkeys(part for option in options for part in option.options))
    if not flat or ANY in flat:
        return ANY
    flat.sort(key=lambda option: option == NONE)
    return flat[0] if len(flat) == 1 else Type("union", parts=tuple(flat))


class TypeReader:
    """Reads the subschemas of one schema. Once `steps` are spent, the rest is `Any`."""

    def __init__(self, root: Schema, steps: int = 600) -> None:
        self._root = root
        self._steps = steps

    def read(self, raw: object, inside: tuple[object, ...] = ()) -> Type:
        """The type of a subschema. `inside` holds the `$ref`s that led to it."""
        self._steps -= 1
        if not isinstance(raw, dict) or (self._steps < 0 and inside):
            return ANY
        reference = raw.get("$ref") if isinstance(raw.get("$ref"), str) else None
        schema = flatten(self._root, raw) if self._steps >= 0 else raw
        keys = len(object_at(schema, "properties")) + len(_listed(schema, "required"))
        self._steps -= keys // 20
        if len(inside) > _MAX_DEPTH or (reference and reference in inside):
            return Type("dict", parts=(ANY,)) if schema.get("type") == "object" else ANY
        found = self._read(schema, (*inside, reference))
        return _union([found, NONE]) if schema.get("nullable") is True else found

    def _read(self, schema: Schema, inside: tuple[object, ...]) -> Type:
        choices = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        if 0 < len(choices) <= _MAX_CHOICES and not any(isinstance(c, float) for c in choices):
            texts = [literal(choice) or "" for choice in choices]
            if all(texts):
                self._steps -= len(texts) // 10
                return _union([NONE if t == "None" else Type("literal", t) for t in texts])
        branches = _listed(schema, "anyOf") or _listed(schema, "oneOf")
        if 0 < len(branches) <= _MAX_CHOICES and "properties" not in schema:
            found = _union([self.read(branch, inside) for branch in branches])
            if found != ANY:
                return found
        names = _listed(schema, "type")[:7] or [schema.get("type")]
        if names == [None]:
            names = ["object" if "properties" in schema else "array" if "items" in schema else ""]
        return _union([self._named(name, schema, inside) for name in names])

    def _named(self, name: object, schema: Schema, inside: tuple[object, ...]) -> Type:
        if name == "array":
            items = None if "prefixItems" in schema else schema.get("items")
            return Type("list", parts=(self.read(items, inside),))
        if name == "object":
            properties, required = object_at(schema, "properties"), required_names(schema)
            fields = tuple(
                Field(
                    key,
                    self.read(sub, inside),
                    key in required,
                    description_of(sub) if isinstance(sub, dict) else "",
                )
                for key, sub in islice(properties.items(), max(min(self._steps, _MAX_FIELDS), 0))
            )
            extra = schema.get("additionalProperties")
            values = ANY if properties else self.read(extra, inside)
            partial = len(fields) < len(properties) or bool(extra)
            return Type("dict", parts=(values,), fields=fields, partial=partial)
        if not isinstance(name, str) or name not in _SCALARS:
            return ANY
        form = schema.get("format") if name == "string" else None
        return Type(
            "scalar", _SCALARS[name], format=_FORMATS.get(form, "") if type(form) is str else ""
        )


def key_name(name: str) -> str:
    """A key as the reference shows it."""
    return name if name.isascii() and name.isidentifier() and len(name) <= 60 else quoted(name)


def _show(shown: Type, depth: int, choices: int) -> str:
    if shown.kind == "union":
        texts = list(dict.fromkeys(_show(part, depth, choices) for part in shown.parts))
        return "|".join(texts if len(texts) <= choices else [*texts[:choices], "…"])
    if shown.kind == "list":
        item = shown.parts[0]
        return "list" if item == ANY else f"list[{_show(item, depth, choices)}]"
    if shown.kind != "dict":
        return f"str({shown.format})" if shown.format else shown.text or "Any"
    if not depth or (not shown.fields and shown.parts[0] == ANY):
        return "dict"
    if not shown.fields:
        return f"dict[str, {_show(shown.parts[0], depth, choices)}]"
    texts = [
        f"{key_name(f.name)}{'' if f.required else '?'}: {_show(f.type, depth - 1, choices)}"
        for f in shown.fields
    ]
    return "{" + ", ".join([*texts, "…"] if shown.partial else texts) + "}"


def show(shown: Type, width: int) -> str:
    """A compact spelling, with as much detail as fits in `width` characters."""
    for depth, choices in ((5, _MAX_CHOICES), (3, 12), (2, 8), (1, 8)):
        if len(text := _show(shown, depth, choices)) <= width:
            return text
    if shown.kind == "list" and shown.parts[0].fields:
        return f"list[{show(shown.parts[0], width - 6)}]"
    if shown.fields:
        keys = ", ".join(key_name(field.name) for field in shown.fields)
        return "{" + (keys if len(keys) < width else keys[:width].rpartition(" ")[0] + " …") + "}"
    return text if len(text := _show(shown, 0, 3)) <= width else "Any"
