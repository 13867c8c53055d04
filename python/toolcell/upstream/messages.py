"""JSON-RPC messages, read no deeper than the reader needs."""

import json
import re
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from toolcell.contract import MAX_ARGUMENTS
from toolcell.limits import KIB, show_size
from toolcell.upstream.errors import NotSent, Unanswered

T = TypeVar("T")

MAX_REQUEST = MAX_ARGUMENTS + 64 * KIB

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_ESCAPE = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID = rb'"id"\s*:\s*"?([0-9]{1,18})"?'
_OPENING = re.compile(
    rb'\s*\{\s*(?:%b\s*,\s*)?%b\s*,\s*(?:%b\s*,\s*)?"(?:result|error)"' % (_VERSION, _ID, _VERSION)
)
_CLOSING = re.compile(rb",\s*%b\s*(?:,\s*%b\s*)?\}\s*$" % (_ID, _VERSION))


class Failure(Struct):
    """A JSON-RPC error."""

    code: int = 0
    message: str = ""
    data: Any = None


class Response(Struct, Generic[T]):
    """The reply to a request."""

    result: T | None = None
    error: Failure | None = None


class Address(Struct):
    """What a message is, and which request it belongs to."""

    id: int | str | None = None
    method: str | None = None


ADDRESS = msgspec.json.Decoder(Address)
ANY_RESPONSE = msgspec.json.Decoder(Response[dict[str, Any]])


def encode(message: dict[str, Any]) -> bytes:
    """A message on one line. Raises NotSent for one that could break a shared connection."""
    try:
        # Not msgspec, which would send NaN as null: what was checked must be what is sent.
        body = _ENCODER.encode({"jsonrpc": "2.0", **message}).encode()
    except UnicodeEncodeError:
        raise NotSent("was not called: an argument holds a lone surrogate") from None
    except (ValueError, TypeError, RecursionError):
        raise NotSent("was not called: the arguments cannot be written as JSON") from None
    if len(body) > MAX_REQUEST:
        raise NotSent(f"was not called: the arguments are over {show_size(MAX_ARGUMENTS)}")
    return body


def decode(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Parse JSON from a server. Raises Unanswered.

    Bad UTF-8, and the half of a surrogate pair that JavaScript leaves when it cuts a string,
    become U+FFFD.
    """
    if not data.isascii():
        # msgspec does not check the text that it skips.
        data = data.decode("utf-8", "replace").encode()
    try:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            if b"\\ud" not in data and b"\\uD" not in data:
                raise
            return decoder.decode(_ESCAPE.sub(lambda match: match[1] or rb"\ufffd", data))
    except msgspec.DecodeError as error:
        raise Unanswered(f"sent a malformed reply: {error}") from None
    except RecursionError:
        raise Unanswered("sent a reply that is nested too deeply") from None


def result_of(response: Response[T]) -> T:
    """The result. Raises Unanswered where there is none."""
    if response.error:
        raise Unanswered(f"answered with an error: {response.error.message}")
    if response.result is None:
        raise Unanswered("sent a malformed reply: it has no result")
    return response.result


def reply_id(head: bytes, tail: bytes = b"") -> int | None:
    """The id of a reply, from its first and last bytes alone. SDKs put it at one end."""
    match = _OPENING.match(head) or _CLOSING.search(tail)
    return int(match[1]) if match else None
