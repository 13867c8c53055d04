"""A script's Decimal arrives as a string. Where a schema wants a number, it becomes one."""

import re
from decimal import Decimal
from typing import Any

from toolcell.catalog.schemas import Schema, table
from toolcell.catalog.types import flatten

# No leading zeros: "007" is an id.
_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]{0,39})(?:\.[0-9]{1,60})?(?:[eE][+-]?[0-9]{1,2})?")
_MAX_STEPS = 20_000
_MAX_DEPTH = 32


class Numbers:
    """One walk over a call's arguments. In doubt, or past its budget, it leaves a value alone."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = _MAX_STEPS

    def convert(self, value: Any, schemas: list[Any], depth: int = 0) -> Any:
        """A copy of `value`, which is to match one of `schemas`."""
        if depth > _MAX_DEPTH or not isinstance(value, str | list | dict):
            return value
        choices = self._choices(schemas)
        if isinstance(value, str):
            return _number(value, {kind for choice in choices for kind in _types(choice)})
        wanted = "array" if isinstance(value, list) else "object"
        choices = [choice for choice in choices if wanted in _types(choice)]
        if not choices:
            return value
        if isinstance(value, list):
            return [
                self.convert(item, self._parts(choices, index), depth + 1)
                for index, item in enumerate(value)
            ]
        return {
            key: self.convert(item, self._parts(choices, key), depth + 1)
            for key, item in value.items()
        }

    def _choices(self, schemas: list[Any]) -> list[Schema]:
        found, waiting = [], list(schemas)
        while waiting:
            self._steps -= 1
            if self._steps < 0:
                return []
            if (schema := waiting.pop()) is False:
                continue
            flat = flatten(self._root, schema)
            branches = flat.get("anyOf", flat.get("oneOf"))
            if isinstance(branches, list) and "type" not in flat:
                self._steps -= len(branches)
                waiting += branches
            else:
                found.append(flat)
        return found

    def _parts(self, choices: list[Schema], key: int | str) -> list[Any]:
        return [_part(choice, key) for choice in choices] if self._steps > 0 else []


def _part(schema: Schema, key: int | str) -> Any:
    if isinstance(key, str):
        other = {} if "patternProperties" in schema else schema.get("additionalProperties")
        return table(schema, "properties").get(key, other)
    first = schema.get("prefixItems", schema.get("items"))
    return first[key] if isinstance(first, list) and key < len(first) else schema.get("items")


def _types(schema: Schema) -> list[str]:
    kinds = schema.get("type", ["string", "array", "object"])
    return [str(kind) for kind in kinds[:8]] if isinstance(kinds, list) else [str(kinds)]


def _number(text: str, kinds: set[str]) -> str | int | float:
    if "string" in kinds or not _DECIMAL.fullmatch(text):
        return text
    exact = Decimal(text)
    if "integer" in kinds and exact == int(exact):
        return int(exact)
    if "number" in kinds and Decimal(repr(float(text))) == exact:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    return text
