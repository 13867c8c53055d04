"""The text that a model reads. The same catalog always gives the same bytes."""

import json
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from toolcell.catalog.names import plain, words
from toolcell.catalog.tool import Offer, Parameter, Tool
from toolcell.catalog.types import Type, description_of, key_name, literal
from toolcell.policy import Policy

BUDGET = 8000
INDEX_BUDGET = 2400

_RULES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength")
_RULES_SHOWN = (*_RULES, "minItems", "maxItems", "pattern", "format")
_VERBS = "get list search find read create add update set delete remove by to for of from all"
_NOT_TOPICS = frozenset(_VERBS.split())
_MONTY = (
    "This Python is a subset: no yield, del, @property, inheritance, enum, io, uuid or operator,"
    " and no tool calls in generator expressions, map, filter or key=."
)


def _summary(text: str, width: int) -> str:
    """As `plain`, but cut after a sentence or a word."""
    line = plain(text, width)
    if not line.endswith("…"):
        return line
    stop = line.rfind(". ")
    if stop < width // 5:
        stop = line.rfind(" ")
    return line[:stop] + "…" if stop > 0 else line


def _size(text: str) -> int:
    """UTF-8 bytes, which follow tokens more closely than characters do."""
    return len(text.encode())


def line(offer: Offer) -> str:
    """One line. A server's prose comes last, behind `#`, so it cannot pose as anything else."""
    about = _summary(offer.description, 160)
    return f"{offer.signature}{offer.mark}{' # ' if about else ''}{about}"


def whole(offers: Sequence[Offer], budget: int) -> str | None:
    """A line for each, or None if that is past the budget."""
    lines = []
    for offer in offers:
        lines.append(line(offer))
        budget -= _size(lines[-1]) + 1
        if budget < -1:
            return None
    return "\n".join(lines) or "No tools are available."


def _group(offer: Offer) -> str:
    if not isinstance(offer, Tool):
        return "skills"
    return f"mcp.{offer.path.partition('.')[0]}" if offer.path else "by call_tool"


def _names(group: str, offers: Sequence[Offer]) -> str:
    names = (
        offer.call_name.removeprefix(f"{group}.") + "!" * ("write" in offer.mark)
        for offer in offers
    )
    return f"{group}: {' '.join(names)}"


def _topics(group: str, offers: Sequence[Offer], room: int) -> str:
    writes = sum("write" in offer.mark for offer in offers)
    text = f"{group}: {len(offers)} tools{f' ({writes} write)' if writes else ''}, about"
    if _size(text) > room:
        return f"{group}: {len(offers)} tools"
    counts = Counter(word for offer in offers for word in words(offer.name[:80]))
    for word in counts.keys() & {f"{word}s" for word in counts}:
        counts[word[:-1]] += counts[word]
        counts[word] = 0
    for word, count in counts.most_common(60):
        if count and 1 < len(word) < 20 and word not in _NOT_TOPICS and word.isalpha():
            if _size(f"{text} {word}") > room:
                break
            text += f" {word}"
    return text.removesuffix(", about")


def index(offers: Sequence[Offer], budget: int) -> str:
    """Each server's tool names, or its topics where the names are past its share of the budget."""
    groups: dict[str, list[Offer]] = {}
    for offer in offers:
        groups.setdefault(_group(offer), []).append(offer)
    head = f"Index of {len(offers)} tools (! marks a write):"
    room = min(budget, INDEX_BUDGET) - _size(head) - 24
    lines = {group: _names(group, members) for group, members in groups.items()}
    # The smallest go first and pass on what they leave, so a huge server crowds nobody out.
    for done, group in enumerate(sorted(lines, key=lambda group: _size(lines[group]))):
        share = room // (len(groups) - done) - 1
        if _size(lines[group]) > share:
            lines[group] = _topics(group, groups[group], share)
        if _size(lines[group]) < room:
            room -= _size(lines[group]) + 1
        else:
            del lines[group]
    left_out = len(groups) - len(lines)
    return "\n".join([head, *lines.values(), *[f"…{left_out} more servers"] * bool(left_out)])


def _nested(path: str, shown: Type) -> Iterator[str]:
    for part in shown.parts:
        yield from _nested(f"{path}[]" if shown.kind == "list" else path, part)
    for field in shown.fields:
        inner = f"{path}.{key_name(field.name)}"
        if field.description:
            yield f"  {inner}: {plain(field.description, 200)}"
        yield from _nested(inner, field.type)


def _notes(parameter: Parameter) -> Iterator[str]:
    name = parameter.python or key_name(parameter.wire)
    rules = [
        f"{rule} {text}"
        for rule in _RULES_SHOWN
        if rule in parameter.schema and (text := literal(parameter.schema[rule]))
    ]
    about = plain(description_of(parameter.schema), 400)
    if note := f"{about} ({', '.join(rules)})".strip() if rules else about:
        yield f"  {name}: {note}"
    yield from _nested(name, parameter.type)


def page(offer: Offer) -> str:
    """The full signature and description, and what the schemas say of each part."""
    notes = [
        f"  policy on {key_name(rule.argument)}: {plain(json.dumps(rule.schema), 300)}"
        for rule in (offer.rule.constraints if isinstance(offer, Tool) else ())
        if rule.argument not in offer.parameters.bound
    ]
    notes += [note for parameter in offer.parameters.listed for note in _notes(parameter)]
    notes += _nested("result", offer.returns)
    lines = [offer.spell(3000) + offer.mark]
    if about := plain(offer.description, 2000):
        lines.append(f"  # {about}")
    room = 6000
    for note in notes:
        if (room := room - len(note)) < 0:
            return "\n".join([*lines, "  …"])
        lines.append(note)
    return "\n".join(lines)


def instructions(offers: Sequence[Offer], policy: Policy, bare: Container[str]) -> str:
    """How to write a script, with only the sentences that this catalog needs."""
    search, describe = (
        f"toolcell.{name}" if name in bare else name for name in ("search_tools", "describe_tool")
    )
    lines = [
        "Run a Python script in a fresh sandbox: no files, network or saved variables."
        " You see only what it prints, so do the whole job in one script and print just the answer."
    ]
    if policy.engine == "monty":
        lines.append(_MONTY)
    if policy.imports is not None:
        lines.append(f"Allowed imports: {', '.join(sorted(policy.imports)) or 'none'}.")
    if not offers:
        return "\n".join(lines)
    listing = whole(offers, BUDGET)
    lines += [
        "Tools are plain functions that return parsed JSON or raise ToolError. For example:",
        'user = mcp.SERVER.TOOL(id="u1")',
        'print(user["name"])',
    ]
    if not listing or any(isinstance(offer, Tool) and offer.controls.any for offer in offers):
        lines.append("To read every page: for item in paginate(mcp.SERVER.TOOL, key=value)")
    if any(isinstance(offer, Tool) and offer.rule.approval for offer in offers):
        lines.append("A call marked approval pauses the run for a person; do not repeat it.")
    if listing:
        lines.append(f'? means optional. For details: print({describe}("SERVER.TOOL"))')
    else:
        lines.append(
            f'Do not guess arguments: first run print({search}("keywords")) for signatures,'
            f' or print({describe}("SERVER.TOOL")) for details.'
        )
    return "\n".join([*lines, "", listing or index(offers, BUDGET)])
