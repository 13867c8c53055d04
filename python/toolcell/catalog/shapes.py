"""The keys and types of a result, for a hint. It shows no values, nor keys that are data."""

import re
from itertools import islice

import msgspec
from msgspec import Raw

from toolcell.catalog.names import words
from toolcell.replies import UNREADABLE, members

_WIDTH = 400
_MAX_KEYS = 24
_SAMPLE = 5
# Each level reads its bytes again, so this bounds the time on a huge result.
_MAX_READ = 96 * 1024 * 1024

_Head = msgspec.defstruct(
    "_Head", [(f"item{n}", Raw, Raw()) for n in range(_SAMPLE)], array_like=True
)
_head = msgspec.json.Decoder(_Head).decode
_KINDS = {b"{": "dict", b"[": "list", b'"': "str", b"t": "bool", b"f": "bool", b"n": "None"}
_FIELD = re.compile(r"[_$@]{0,2}[A-Za-z]{1,30}(?:[_-][A-Za-z]{1,20}){0,5}")
_NUMBERED = re.compile(r"(?i)(?:address|line|street|sha|md|ipv|utf|base|iso)_?\d{1,3}(?!\d)")
_VOCABULARY = """
    id key name title type kind status state code count total amount price value data item result
    row record entry error message text content description url path email phone address city
    country zip date time at created updated start end from to page cursor token size limit offset
    user order customer product account currency quantity number version label tag meta info ok
    success width height lat lon latitude longitude min max x y summary body detail reason balance
"""
_FIELD_WORDS = frozenset(_VOCABULARY.split())


def _kind(raw: Raw) -> str:
    start = bytes(memoryview(raw)[:64])
    return _KINDS.get(start[:1]) or ("int" if start.lstrip(b"-").isdigit() else "float")


def _looks_like_a_field(key: str) -> bool:
    if len(key) > 40 or not _FIELD.fullmatch(_NUMBERED.sub("n", key)):
        return False
    parts = words(key)
    # Random tokens change case far more often than names do.
    return len(parts) < 4 or len(key) >= 3 * len(parts)


def _has_common_field_word(key: str) -> bool:
    last = words(key)[-1]
    return last in _FIELD_WORDS or last.removesuffix("s") in _FIELD_WORDS


def _fields(objects: list[dict[str, Raw]]) -> list[str]:
    """The keys that are field names. If all values have one type, the keys may be data."""
    first = {key: raw for item in objects for key, raw in islice(item.items(), 200)}
    keys = [key for key in first if _looks_like_a_field(key)]
    if not keys or len(keys) * 2 < len(first) or max(map(len, objects)) > 200:
        return []
    kinds = {_kind(raw).replace("float", "int") for raw in first.values()} - {"None"}
    familiar = [key for key in keys if _has_common_field_word(key)]
    plurals = kinds == {"list"} and all(key.islower() and key.endswith("s") for key in keys)
    if len(familiar) * 3 >= len(keys) or (len(kinds) > 1 and len(keys) == len(first)):
        return keys
    return keys if plurals and len(keys) <= 2 else familiar


class _ShapeReader:
    def __init__(self) -> None:
        self._bytes_left = _MAX_READ

    def shape(self, samples: list[Raw], depth: int) -> str:
        """One shape for several values that sit in the same place."""
        kinds: dict[str, list[Raw]] = {}
        for raw in samples[:_SAMPLE]:
            kinds.setdefault(_kind(raw), []).append(raw)
        shapes = []
        for kind, alike in sorted(kinds.items(), key=lambda pair: pair[0] == "None"):
            if kind in ("dict", "list") and depth:
                self._bytes_left -= sum(max(len(raw), 50_000) for raw in alike)
                if self._bytes_left >= 0:
                    kind = self._dict(alike, depth) if kind == "dict" else self._list(alike, depth)
            shapes.append(kind)
        return "|".join(shapes)

    def _list(self, lists: list[Raw], depth: int) -> str:
        items = [item for raw in lists for item in msgspec.structs.astuple(_head(raw)) if len(item)]
        return f"[{self.shape(items, depth - 1)}]"

    def _dict(self, samples: list[Raw], depth: int) -> str:
        objects = [members(raw) for raw in samples]
        fields = _fields(objects)
        parts = [
            f"{key}: {self.shape([item[key] for item in objects if key in item], depth - 1)}"
            for key in fields[:_MAX_KEYS]
        ]
        named = set(fields)
        others = (raw for item in objects for key, raw in item.items() if key not in named)
        if rest := [*islice(others, _SAMPLE)]:
            parts.append(f"<key>: {self.shape(rest, depth - 1)}")
        return "{" + ", ".join([*parts, "…"] if len(fields) > _MAX_KEYS else parts) + "}"


def shape(result: bytes) -> str:
    """Such as `{orders: [{id: str, total: float}], next_cursor: None}`. Never raises."""
    raw = Raw(result.strip() or b"null")
    text = _kind(raw)
    for depth in (5, 3, 2, 1) if len(result) < 1024 * 1024 else (3,):
        try:
            text = _ShapeReader().shape([raw], depth)
        except UNREADABLE:
            break
        if len(text) <= _WIDTH:
            break
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"
