"""How the shapes of a tool's replies combine into one that stops changing."""

from collections.abc import Sequence
from functools import reduce

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from toolcell.catalog.shapes import Shape, ShapeReader, common_format
from toolcell.catalog.types import ANY, Field, Type
from toolcell.replies import UNREADABLE

_RUNS = 5
_RUNS_WITH_AN_EMPTY_LIST = 50
_SAMPLE = 20
_MAX_DEPTH = 6
_MAX_KEYS = 40
_MAX_KEY_LENGTH = 30
_MAX_BYTES = 6000


class LearnedShape(Struct, frozen=True):
    """What `runs` runs have shown of one tool, while it had this `definition`."""

    key: str
    definition: str
    shape: Shape
    runs: int = 1

    @property
    def is_settled(self) -> bool:
        return self.runs >= (_RUNS_WITH_AN_EMPTY_LIST if _empty_lists(self.shape) else _RUNS)

    def after(self, seen: "LearnedShape") -> "LearnedShape":
        """This shape, completed by one more run."""
        if seen.definition != self.definition:
            return seen
        if self.is_settled:
            return self
        shape = _within_size(_merge(self.shape, seen.shape))
        # A search may find nothing at first, and its rows are what the model most needs.
        if self.runs >= _RUNS and _empty_lists(shape) >= _empty_lists(self.shape):
            shape = self.shape
        return replace(self, shape=shape, runs=self.runs + 1)


def shape_of(replies: Sequence[bytes]) -> Shape | None:
    """One shape for these JSON values. None if one of them cannot be read."""
    reader = ShapeReader(_SAMPLE, _MAX_KEYS, _MAX_KEY_LENGTH)
    try:
        shapes = [reader.read([Raw(reply.strip())], _MAX_DEPTH) for reply in replies]
    except UNREADABLE:
        return None
    return _within_size(reduce(_merge, shapes))


def _empty_lists(shape: Shape) -> int:
    """How many lists have never had an item, leaving out those inside other lists."""
    return (shape.items == Shape()) + sum(map(_empty_lists, (shape.fields or {}).values()))


def _merge(old: Shape, new: Shape) -> Shape:
    def of_kind(kind: str) -> list[Shape]:
        return [shape for shape in (old, new) if kind in shape.kinds]

    items = [shape.items for shape in of_kind("list")]
    return replace(
        _merge_objects(*objects) if len(objects := of_kind("dict")) == 2 else (*objects, old)[0],
        kinds=tuple(dict.fromkeys(old.kinds + new.kinds)),
        format=common_format({shape.format for shape in of_kind("str")}),
        items=reduce(_merge, filter(None, items)) if items and all(items) else None,
        optional=old.optional or new.optional,
    )


def _merge_objects(old: Shape, new: Shape) -> Shape:
    if old.fields is None or new.fields is None:
        return Shape()
    # With no key in common, the arguments choose the keys, as with a tool that runs a query.
    if old.fields and new.fields and old.fields.keys().isdisjoint(new.fields):
        return Shape()
    fields = {
        key: _merge(old.fields[key], new.fields[key])
        if key in old.fields and key in new.fields
        else replace(shape, optional=True)
        for key, shape in (old.fields | new.fields).items()
    }
    return Shape(
        fields=dict([*fields.items()][:_MAX_KEYS]),
        values=_merge(old.values, new.values)
        if old.values and new.values
        else old.values or new.values,
        more_fields=old.more_fields or new.more_fields or len(fields) > _MAX_KEYS,
    )


def _cut(shape: Shape, depth: int) -> Shape:
    if not depth:
        return Shape(shape.kinds, shape.format, optional=shape.optional)
    return replace(
        shape,
        items=shape.items and _cut(shape.items, depth - 1),
        fields=shape.fields and {key: _cut(each, depth - 1) for key, each in shape.fields.items()},
        values=shape.values and _cut(shape.values, depth - 1),
    )


def _within_size(shape: Shape) -> Shape:
    cuts = (_cut(shape, depth) for depth in range(_MAX_DEPTH, -1, -1))
    return next(cut for cut in cuts if len(msgspec.json.encode(cut)) <= _MAX_BYTES)


def to_type(shape: Shape | None) -> Type:
    """What was only ever None, or never seen, is `Any`."""
    if shape is None or shape.kinds in ((), ("None",)):
        return ANY
    kinds = [kind for kind in shape.kinds if kind != "int" or "float" not in shape.kinds]
    options = [_option(shape, kind) for kind in sorted(kinds, key=lambda kind: kind == "None")]
    return options[0] if len(options) == 1 else Type("union", parts=tuple(options))


def _option(shape: Shape, kind: str) -> Type:
    if kind == "list":
        return Type("list", parts=(to_type(shape.items),))
    if kind != "dict":
        # Digits alone are more often an id than a number.
        is_marked = kind == "str" and shape.format != "digits"
        return Type("scalar", kind, format=shape.format if is_marked else "")
    if not shape.fields:
        return Type("dict", parts=(to_type(shape.values),))
    fields = (Field(key, to_type(each), not each.optional) for key, each in shape.fields.items())
    partial = shape.more_fields or shape.values is not None
    return Type("dict", parts=(ANY,), fields=tuple(fields), partial=partial)
