"""Turns a script's values into JSON."""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_AS_TEXT = (decimal.Decimal, uuid.UUID, fractions.Fraction, datetime.timedelta)
_SCALARS = (str, int, float, type(None))


class NotJson(TypeError):
    """The message says which part of a value JSON cannot hold."""


def _simplify(value: Any) -> Any:
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        # Sorted, so that both engines give the same JSON.
        try:
            return sorted(value)
        except TypeError:
            return sorted(value, key=repr)
    if isinstance(value, Iterable) and not isinstance(value, (bytes, bytearray, asyncio.Future)):
        return list(value)
    raise NotJson(f"a value of type {type(value).__name__} is not JSON")


def _key(key: Any) -> Any:
    if isinstance(key, (*_AS_TEXT, datetime.date, datetime.time, enum.Enum)):
        key = _simplify(key)
    if not isinstance(key, _SCALARS):
        raise NotJson(f"a dict key of type {type(key).__name__} is not JSON")
    return key


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        return {_key(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return _plain(_simplify(value))


def _encoder(quote: Callable[[str], str]) -> Callable[[Any], str]:
    """For plain values. `JSONEncoder` would make its C encoder anew on each call."""
    chunks = json.encoder.c_make_encoder(
        None, _simplify, quote, None, ":", ",", False, False, False
    )
    return lambda value: "".join(chunks(value, 0))


_encode = _encoder(json.encoder.encode_basestring)
to_message = _encoder(json.encoder.encode_basestring_ascii)


def to_json(value: Any) -> str:
    """Raises NotJson."""
    try:
        value = _plain(value)
    except RecursionError:
        raise NotJson("a value that contains itself, or nests this deep, is not JSON") from None
    try:
        return _encode(value)
    except ValueError as error:
        raise NotJson(str(error)) from None


def sendable(text: str) -> str:
    """Replace lone surrogates, which trap when they are sent to the host."""
    return text if text.isascii() else text.encode("utf-8", "replace").decode()
