"""Work on a large JSON text a slice at a time.

A parser holds the interpreter's lock for a whole call, so a worker thread alone would not keep
the event loop running. The lock is released between slices.
"""

import re
import time
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from toolcell.limits import KIB

SLICE = 256 * KIB

_STRING = msgspec.json.Decoder(str)
_RAW = msgspec.json.Decoder(Raw)
_COMMA = re.compile(rb"(?=,)")
_BETWEEN_OBJECTS = re.compile(rb"\}(?=,\s{0,16}\{)")


def _slices(data: memoryview, boundary: re.Pattern[bytes]) -> Iterator[bytes]:
    """The parts of `data`, without the comma that follows each chosen boundary."""
    start = 0
    while match := boundary.search(data, start + SLICE, start + 2 * SLICE):
        yield bytes(data[start : match.end()])
        start = match.end() + 1
        time.sleep(0)
    yield bytes(data[start:])


def unescape(string: Raw) -> bytes:
    """The UTF-8 text of a well-formed JSON string. No escape or character contains a comma."""
    parts = _slices(memoryview(string)[1:-1], _COMMA)
    return b",".join(_STRING.decode(b'"%b"' % part).encode() for part in parts)


def beginning(string: Raw) -> str:
    """The first slice of a well-formed JSON string, as text."""
    return _STRING.decode(b'"%b"' % next(_slices(memoryview(string)[1:-1], _COMMA)))


def is_long_list(text: bytes) -> bool:
    """Whether this UTF-8 is a well-formed JSON array of many objects. False means unknown.

    If every slice parses as a list of items, so does the whole. A cut anywhere but between two
    items gives a slice that does not parse.
    """
    if len(text) <= SLICE or not (text.startswith(b"[") and text.endswith(b"]")):
        return False
    try:
        for part in _slices(memoryview(text)[1:-1], _BETWEEN_OBJECTS):
            _RAW.decode(b"[%b]" % part)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
