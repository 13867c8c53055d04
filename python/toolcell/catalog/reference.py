"""The text that a model reads. The same catalog always gives the same bytes."""

import json
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from toolcell.catalog.names import plain, words
from toolcell.catalog.tool import Parameter, Tool, ToolOrSkill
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


def tool_line(tool: ToolOrSkill) -> str:
    """One line. A server's prose comes last, behind `#`, so it cannot pose as anything else."""
    about = _summary(tool.description, 160)
    return f"{tool.signature}{tool.mark}{' # ' if about else ''}{about}"


def signatures(tools: Sequence[ToolOrSkill], budget: int) -> str | None:
    """A line for each tool, or None if they exceed `budget` bytes."""
    lines = []
    for tool in tools:
        lines.append(tool_line(tool))
        budget -= _size(lines[-1]) + 1
        if budget < -1:
            return None
    return "\n".join(lines) or "No tools are available."


def _group(tool: ToolOrSkill) -> str:
    if not isinstance(tool, Tool):
        return "skills"
    return f"mcp.{tool.path.partition('.')[0]}" if tool.path else "by call_tool"


def _name_list(group: str, tools: Sequence[ToolOrSkill]) -> str:
    names = (
        tool.call_name.removeprefix(f"{group}.") + "!" * ("write" in tool.mark) for tool in tools
    )
    return f"{group}: {' '.join(names)}"


def _topic_list(group: str, tools: Sequence[ToolOrSkill], room: int) -> str:
    writes = sum("write" in tool.mark for tool in tools)
    text = f"{group}: {len(tools)} tools{f' ({writes} write)' if writes else ''}, about"
    if _size(text) > room:
        return f"{group}: {len(tools)} tools"
    counts = Counter(word for tool in tools for word in words(tool.name[:80]))
    for word in counts.keys() & {f"{word}s" for word in counts}:
        counts[word[:-1]] += counts[word]
        counts[word] = 0
    for word, count in counts.most_common(60):
        if count and 1 < len(word) < 20 and word not in _NOT_TOPICS and word.isalpha():
            if _size(f"{text} {word}") > room:
                break
            text += f" {word}"
    return text.removesuffix(", about")


def index(tools: Sequence[ToolOrSkill], budget: int) -> str:
    """Each server's tool names, or their commonest words if the names exceed its share."""
    groups: dict[str, list[ToolOrSkill]] = {}
    for tool in tools:
        groups.setdefault(_group(tool), []).append(tool)
    head = f"Index of {len(tools)} tools (! marks a write):"
    room = min(budget, INDEX_BUDGET) - _size(head) - 24
    lines = {group: _name_list(group, members) for group, members in groups.items()}
    # Smallest first, each leaving its unused share to the rest, so a huge server hides no other.
    for done, group in enumerate(sorted(lines, key=lambda group: _size(lines[group]))):
        share = room // (len(groups) - done) - 1
        if _size(lines[group]) > share:
            lines[group] = _topic_list(group, groups[group], share)
        if _size(lines[group]) < room:
            room -= _size(lines[group]) + 1
        else:
            del lines[group]
    left_out = len(groups) - len(lines)
    return "\n".join([head, *lines.values(), *[f"…{left_out} more servers"] * bool(left_out)])


def _field_notes(path: str, shown: Type) -> Iterator[str]:
    for part in shown.parts:
        yield from _field_notes(f"{path}[]" if shown.kind == "list" else path, part)
    for field in shown.fields:
        inner = f"{path}.{key_name(field.name)}"
        if field.description:
            yield f"  {inner}: {plain(field.description, 200)}"
        yield from _field_notes(inner, field.type)


def _parameter_notes(parameter: Parameter) -> Iterator[str]:
    name = parameter.python or key_name(parameter.wire)
    rules = [
        f"{rule} {text}"
        for rule in _RULES_SHOWN
        if rule in parameter.schema and (text := literal(parameter.schema[rule]))
    ]
    about = plain(description_of(parameter.schema), 400)
    if note := f"{about} ({', '.join(rules)})".strip() if rules else about:
        yield f"  {name}: {note}"
    yield from _field_notes(name, parameter.type)


def details(tool: ToolOrSkill) -> str:
    """The full signature and description, and what the schemas say of each part."""
    notes = [
        f"  policy on {key_name(rule.argument)}: {plain(json.dumps(rule.schema), 300)}"
        for rule in (tool.rule.constraints if isinstance(tool, Tool) else ())
        if rule.argument not in tool.parameters.bound
    ]
    notes += [note for parameter in tool.parameters.listed for note in _parameter_notes(parameter)]
    notes += _field_notes("result", tool.returns)
    lines = [tool.spell(3000) + tool.mark]
    if about := plain(tool.description, 2000):
        lines.append(f"  # {about}")
    room = 6000
    for note in notes:
        if (room := room - len(note)) < 0:
            return "\n".join([*lines, "  …"])
        lines.append(note)
    return "\n".join(lines)


def instructions(tools: Sequence[ToolOrSkill], policy: Policy, bare: Container[str]) -> str:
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
    if not tools:
        return "\n".join(lines)
    listing = signatures(tools, BUDGET)
    lines += [
        "Tools are plain functions that return parsed JSON or raise ToolError. For example:",
        'user = mcp.SERVER.TOOL(id="u1")',
        'print(user["name"])',
    ]
    if not listing or any(isinstance(tool, Tool) and tool.controls.any for tool in tools):
        lines.append("To read every page: for item in paginate(mcp.SERVER.TOOL, key=value)")
    if any(isinstance(tool, Tool) and tool.rule.approval for tool in tools):
        lines.append("A call marked approval pauses the run for a person; do not repeat it.")
    if listing:
        lines.append(f'? means optional. For details: print({describe}("SERVER.TOOL"))')
    else:
        lines.append(
            f'Do not guess arguments: first run print({search}("keywords")) for signatures,'
            f' or print({describe}("SERVER.TOOL")) for details.'
        )
    return "\n".join([*lines, "", listing or index(tools, BUDGET)])
