"""Names for result shapes that several tools share, so that the reference spells each once."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from toolcell.catalog.names import words
from toolcell.catalog.tool import ToolOrSkill
from toolcell.catalog.types import Type, show

_WIDTH = 3000
_SHORTEST = 40
"""A shorter shape is spelled out each time: its name would save nothing."""
_VAGUE = "all by data find for get id ids item items list of result results row rows search"
_NOT_NOUNS = frozenset(_VAGUE.split())
_TAKEN = frozenset({"Any", "None", "True", "False"})


def _noun(name: str) -> str | None:
    """`list_open_orders` gives `Order`."""
    nouns = [w for w in words(name[:80]) if w.isascii() and w.isalpha() and w not in _NOT_NOUNS]
    if not nouns:
        return None
    noun = nouns[-1][:20]
    if noun.endswith("ies"):
        noun = f"{noun[:-3]}y"
    elif not noun.endswith(("ss", "us", "is")):
        noun = noun.removesuffix("s") or noun
    return noun.capitalize()


class ShapeNames:
    """The object shapes that occur more than once in these tools' results."""

    def __init__(self, tools: Sequence[ToolOrSkill]) -> None:
        self._uses: Counter[str] = Counter()
        self._nouns: dict[str, list[str]] = {}
        for tool in tools:
            self._count(tool.returns, _noun(tool.name), None)
        self._names: dict[str, str] = {}
        for text in (text for text, uses in self._uses.items() if uses > 1):
            noun = Counter(self._nouns[text] or ["Item"]).most_common(1)[0][0]
            taken = {*_TAKEN, *self._names.values()}
            numbered = (f"{noun}{n if n > 1 else ''}" for n in range(1, len(taken) + 2))
            self._names[text] = next(name for name in numbered if name not in taken)

    def _count(self, shape: Type, outer: str | None, key: str | None) -> None:
        noun = (key and _noun(key)) or outer
        if shape.fields and len(text := show(shape, _WIDTH)) >= _SHORTEST:
            self._uses[text] += 1
            # A key may name a role, such as `source`, so a tool's own noun counts for more.
            self._nouns.setdefault(text, []).extend([noun] * (1 if key else 2) if noun else [])
            if self._uses[text] > 1:
                return
        for part in shape.parts:
            self._count(part, noun, None)
        for field in shape.fields:
            self._count(field.type, noun, field.name)

    def named(self, shape: Type) -> Type:
        """`shape`, with a name in place of each repeated shape."""
        if name := self._name_of(shape):
            return Type("scalar", name)
        return self._with_named_parts(shape)

    def definitions(self, shape: Type) -> Iterator[tuple[str, Type]]:
        """The names that `shape` uses and their meanings, innermost first."""
        for part in (*shape.parts, *(field.type for field in shape.fields)):
            yield from self.definitions(part)
        if name := self._name_of(shape):
            yield name, self._with_named_parts(shape)

    def _name_of(self, shape: Type) -> str | None:
        return self._names.get(show(shape, _WIDTH)) if self._names and shape.fields else None

    def _with_named_parts(self, shape: Type) -> Type:
        fields = tuple(replace(field, type=self.named(field.type)) for field in shape.fields)
        return replace(shape, parts=tuple(map(self.named, shape.parts)), fields=fields)
