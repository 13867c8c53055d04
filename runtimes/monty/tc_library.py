"""Names that Monty's own modules lack, or that a script needs to be more forgiving."""

import copy
import dataclasses
import datetime
import json

UTC = datetime.timezone.utc


class TypedDict:
    pass


def loads(text, **options):
    """A tool's result is already parsed, and scripts often parse it again."""
    if isinstance(text, (dict, list, int, float)):
        return json.loads(json.dumps(text), **options) if options else text
    return json.loads(text, **options)


def _listed(value, path):
    if not isinstance(value, (dict, list, tuple)):
        return value
    if id(value) in path:
        raise ValueError("Circular reference detected")
    path = [*path, id(value)]
    if isinstance(value, dict):
        return {key: _listed(item, path) for key, item in value.items()}
    return [_listed(item, path) for item in value]


def dumps(obj, *, default=None, **options):
    """Monty's own does not take a named tuple for a tuple."""
    if default is not None:
        options["default"] = lambda value: _listed(default(value), [])
    return json.dumps(_listed(obj, []), **options)


def wraps(wrapped):
    # Monty's functions have no name or docstring to copy.
    return lambda wrapper: wrapper


def _fields(value):
    return {name: getattr(value, name) for name in type(value).__dataclass_fields__}


def _copied(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = _fields(value)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_copied(item) for item in value])
    return copy.deepcopy(value)


def asdict(value):
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise TypeError("asdict() should be called on dataclass instances")
    return _copied(value)


def replace(value, /, **changes):
    return type(value)(**(_fields(value) | changes))
