"""Turns the values that JSON lacks into ones that it has."""

import dataclasses
import datetime
import decimal
import json
import math

MAX_NESTING = 100


def _text(value):
    if isinstance(value, (datetime.datetime, datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, datetime.timedelta)) or hasattr(value, "_tc_is_text"):
        return str(value)
    return None


def _key(key):
    if key is None or isinstance(key, (str, int, float)):
        return key
    text = _text(key)
    if text is None:
        raise TypeError(f"a dict key of type {type(key).__name__} is not JSON")
    return text


def _ordered(items):
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _plain(value, path):
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise TypeError(f"{value} is not JSON, which has no NaN or infinity; use None")
        return value
    text = _text(value)
    if text is not None:
        return text
    if id(value) in path:
        raise TypeError("a value that contains itself is not JSON")
    if len(path) >= MAX_NESTING:
        raise TypeError(f"a value that nests more than {MAX_NESTING} deep is not JSON")
    path = [*path, id(value)]
    name = type(value).__name__
    if isinstance(value, dict):
        return {_key(key): _plain(item, path) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return [_plain(item, path) for item in _ordered(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = type(value).__dataclass_fields__
        return {field: _plain(getattr(value, field), path) for field in fields}
    if name in ("coroutine", "Task"):
        raise TypeError("a coroutine is not JSON; await it first")
    try:
        items = None if isinstance(value, bytes) or hasattr(value, "_tc_via") else iter(value)
    except TypeError:
        items = None
    if items is None:
        raise TypeError(f"a value of type {name} is not JSON")
    return [_plain(item, path) for item in items]


def convert(value):
    """JSON text. Raises TypeError."""
    try:
        plain = _plain(value, [])
        return json.dumps(plain, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except ValueError as error:
        raise TypeError(str(error)) from None
