"""The keys and types of a result, to hint at or to learn. No values, nor keys that are data."""

import re
from itertools import islice

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from toolcell.catalog.names import words
from toolcell.replies import UNREADABLE, members

_WIDTH = 400
_MAX_SAMPLE = 20
# Each level reads its bytes again, so this bounds the time on a huge result.
_MAX_READ = 96 * 1024 * 1024

_Head = msgspec.defstruct(
    "_Head", [(f"item{n}", Raw, Raw()) for n in range(_MAX_SAMPLE)], array_like=True
)
_head = msgspec.json.Decoder(_Head).decode
_KINDS = {b"{": "dict", b"[": "list", b'"': "str", b"t": "bool", b"f": "bool", b"n": "None"}
_FORMATS = {
    "digits": re.compile(rb'"-?\d{1,40}"'),
    "decimal": re.compile(rb'"-?\d{1,40}\.\d{1,40}"'),
    "YYYY-MM-DD": re.compile(rb'"\d{4}-[01]\d-[0-3]\d"'),
    "ISO time": re.compile(rb'"\d{4}-[01]\d-[0-3]\dT\d\d:\d\d[\d:.+Z-]{0,24}"'),
}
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


class Shape(Struct, frozen=True, omit_defaults=True):
    """The values that were seen in one place. Learned shapes are stored in this form."""

    kinds: tuple[str, ...] = ()
    format: str = ""
    """What every string here was."""
    items: "Shape | None" = None
    """None if the lists were not read. If they were empty, it has no kinds."""
    fields: "dict[str, Shape] | None" = None
    """None if the objects were not read, or had nothing in common."""
    values: "Shape | None" = None
    """What is under the keys that are data."""
    more_fields: bool = False
    optional: bool = False
    """For a field, whether some objects lacked it."""


def _kind(raw: Raw) -> str:
    start = bytes(memoryview(raw)[:64])
    return _KINDS.get(start[:1]) or ("int" if start.lstrip(b"-").isdigit() else "float")


def _looks_like_a_field(key: str) -> bool:
    if len(key) > 40 or not key.isascii() or not _FIELD.fullmatch(_NUMBERED.sub("n", key)):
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


def common_format(formats: set[str]) -> str:
    """The format that strings of all these formats have, or nothing."""
    if formats == {"digits", "decimal"}:
        return "decimal"
    return next(iter(formats)) if len(formats) == 1 else ""


def _format(string: Raw) -> str:
    return next((name for name, form in _FORMATS.items() if form.fullmatch(memoryview(string))), "")


class ShapeReader:
    """Reads `sample` values in each place, and keeps `max_keys` fields of an object."""

    def __init__(self, sample: int = 5, max_keys: int = 24, max_key_length: int = 40) -> None:
        self._sample, self._max_keys, self._max_key_length = sample, max_keys, max_key_length
        self._bytes_left = _MAX_READ

    def read(self, samples: list[Raw], depth: int) -> Shape:
        """One shape for several values that sit in the same place. Raises one of UNREADABLE."""
        kinds: dict[str, list[Raw]] = {}
        for raw in samples[: self._sample]:
            kinds.setdefault(_kind(raw), []).append(raw)
        found = Shape(tuple(kinds), common_format({*map(_format, kinds.get("str", ()))}))
        for kind, alike in kinds.items():
            if kind in ("dict", "list") and depth:
                self._bytes_left -= sum(max(len(raw), 50_000) for raw in alike)
                if self._bytes_left >= 0:
                    found = (self._dict if kind == "dict" else self._list)(found, alike, depth)
        return found

    def _list(self, found: Shape, lists: list[Raw], depth: int) -> Shape:
        items = [item for raw in lists for item in astuple(_head(raw)) if len(item)]
        return replace(found, items=self.read(items, depth - 1))

    def _dict(self, found: Shape, samples: list[Raw], depth: int) -> Shape:
        objects = [members(raw) for raw in samples]
        named = [key for key in _fields(objects) if len(key) <= self._max_key_length]
        fields = {}
        for key in named[: self._max_keys]:
            values = [item[key] for item in objects if key in item]
            fields[key] = replace(self.read(values, depth - 1), optional=len(values) < len(objects))
        is_named = set(named).__contains__
        others = (raw for item in objects for key, raw in item.items() if not is_named(key))
        rest = [*islice(others, self._sample)]
        return replace(
            found,
            fields=fields,
            values=self.read(rest, depth - 1) if rest else None,
            more_fields=len(named) > self._max_keys,
        )


def _spell(found: Shape) -> str:
    texts = []
    for kind in sorted(found.kinds, key=lambda kind: kind == "None"):
        if kind == "list" and found.items is not None:
            kind = f"[{_spell(found.items)}]"
        elif kind == "dict" and found.fields is not None:
            parts = [f"{key}: {_spell(each)}" for key, each in found.fields.items()]
            parts += [f"<key>: {_spell(found.values)}"] if found.values else []
            kind = "{" + ", ".join([*parts, "…"] if found.more_fields else parts) + "}"
        texts.append(kind)
    return "|".join(texts)


def shape(result: bytes) -> str:
    """Such as `{orders: [{id: str, total: float}], next_cursor: None}`. Never raises."""
    raw = Raw(result.strip() or b"null")
    text = _kind(raw)
    for depth in (5, 3, 2, 1) if len(result) < 1024 * 1024 else (3,):
        try:
            text = _spell(ShapeReader().read([raw], depth))
        except UNREADABLE:
            break
        if len(text) <= _WIDTH:
            break
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"
