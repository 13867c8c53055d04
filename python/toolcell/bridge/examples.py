"""Worked examples for a small model, made from the caller's own tools.

An example only reads, and its output is a placeholder, so it states no fact that a model could
repeat. Of a server's text it holds only short names.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from toolcell.bridge.chat import Message, script_message
from toolcell.catalog import Tool
from toolcell.catalog.names import words
from toolcell.catalog.reference import page_items, row_fields
from toolcell.catalog.tool import Parameter
from toolcell.catalog.types import Field, Type
from toolcell.policy import CLIENT

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
_VERBS = ("list", "search", "find", "get", "read", "all")
# Only ids are made up. A small model copies any other made-up value into its own calls.
_SAMPLE_IDS = {"str": '"A1"', "int": "7"}
_MADE_UP = (
    "\n\nThe first {} exchanges are examples, with made-up output. The user did not see them."
)
_FORM = (
    "\n\nNever guess what a tool can tell you. Reply first with a script that calls one, in this "
    "form:\n```python\nprint({}(...))\n```"
)


class _Example(Struct, frozen=True):
    question: str
    script: str
    output: str
    answer: str


class _Column(Struct, frozen=True):
    """A key of a row, and the expression that reads it from the row `r`."""

    key: str
    value: str
    is_number: bool


def _spoken(name: str) -> str:
    """At most three words, so that a server's name cannot put a sentence in a user's message."""
    return " ".join([word for word in words(name) if word not in _VERBS][-3:]) or "rows"


def _is_id(name: str) -> bool:
    return words(name)[-1:] == ["id"]


def _required(tool: Tool) -> list[Parameter]:
    return [parameter for parameter in tool.parameters.listed if parameter.must_be_passed]


def _columns(fields: Sequence[Field], row: str = "r") -> Iterator[_Column]:
    """The texts and numbers that every row has, other than ids."""
    for field in fields:
        if not field.required or not _NAME.fullmatch(field.name) or _is_id(field.name):
            continue
        value = f'{row}["{field.name}"]'
        if field.type.format == "decimal":
            yield _Column(field.name, f"float({value})", True)
        elif field.type in (Type("scalar", "str"), Type("scalar", "int"), Type("scalar", "float")):
            yield _Column(field.name, value, field.type.text != "str")
        elif row == "r":
            yield from _columns(field.type.fields, value)


def _choice(tool: Tool) -> tuple[str, str] | None:
    """A parameter that has a fixed set of values, and the last of them."""
    for parameter in tool.parameters.listed:
        name, last = parameter.python or "", parameter.type.options[-1].text
        if _NAME.fullmatch(name) and last.startswith("'") and _NAME.fullmatch(last[1:-1]):
            return name, last[1:-1]
    return None


def _fetch(tool: Tool, *arguments: str) -> str:
    if page_items(tool):
        return f"rows = paginate({', '.join([tool.call_name, *arguments])})\n"
    return f"rows = {tool.called_with(', '.join(arguments))}\n"


def _row_examples(tool: Tool) -> Iterator[_Example]:
    """The common ways to reduce rows to an answer, for the kinds of column that the rows have."""
    columns = [c for c in _columns(row_fields(tool)) if c.key not in tool.parameters.wires]
    texts, numbers = ([c for c in columns if c.is_number == wanted] for wanted in (False, True))
    noun = some = _spoken(tool.name)
    every = narrowed = _fetch(tool)
    if choice := _choice(tool):
        some, narrowed = f"{choice[1]} {noun}", _fetch(tool, '{}="{}"'.format(*choice))

    def count(fetch: str, column: _Column, test: str) -> str:
        return (
            f"# {column.key} is not a parameter, so test each row\n{fetch}"
            f"rows = [r for r in rows if {column.value} {test}]\nprint(len(rows))"
        )

    for column in texts[:1]:
        yield _Example(
            f"Which {_spoken(column.key)} has the most {some}?",
            f"from collections import Counter\n{narrowed}"
            f"print(Counter({column.value} for r in rows).most_common(1))",
            "[('X', N)]",
            f"X has the most {some}.",
        )
    for column in numbers[:1]:
        spoken = _spoken(column.key)
        yield _Example(
            f"Which of the {noun} has the highest {spoken}?",
            f"{every}print(max(rows, key=lambda r: {column.value}))",
            f"{{'id': 'X', '{column.key}': N}}",
            f"X has the highest {spoken}, N.",
        )
        yield _Example(
            f"What is the sum of {spoken} of the {some}?",
            f"{narrowed}print(round(sum({column.value} for r in rows), 2))",
            "N",
            "The sum is N.",
        )
        yield _Example(
            f"How many {noun} have a {spoken} below 20?",
            count(every, column, "< 20"),
            "N",
            f"N {noun} have a {spoken} below 20.",
        )
    for column in texts[-1:]:
        spoken = _spoken(column.key)
        yield _Example(
            f"How many {some} have the {spoken} X?",
            count(narrowed, column, '== "X"'),
            "N",
            f"N {some} have the {spoken} X.",
        )


def _lookup_examples(tools: Sequence[Tool]) -> Iterator[_Example]:
    """A call by id, and two calls if one's result has the id that another takes."""
    by_id: dict[str, tuple[Tool, str]] = {}
    for tool in tools:
        match _required(tool):
            case [Parameter(python=str(name), type=kind)] if _NAME.fullmatch(name) and _is_id(name):
                if sample := _SAMPLE_IDS.get(kind.text):
                    by_id.setdefault(name, (tool, sample))
    for name, (tool, sample) in list(by_id.items())[:1]:
        yield _Example(
            f"Look up the {_spoken(tool.name)} for {_spoken(name)} {sample}.",
            f"print({tool.called_with(f'{name}={sample}')})",
            "X",
            "It is X.",
        )
    for name, (tool, sample) in by_id.items():
        for key in (field.name for field in tool.returns.fields):
            if key in by_id and key not in (name, "id"):
                other = by_id[key][0]
                second = other.called_with(f'{key}=first["{key}"]')
                yield _Example(
                    f"Which {_spoken(other.name)} is behind {_spoken(tool.name)} {sample}?",
                    f"first = {tool.called_with(f'{name}={sample}')}\nprint({second})",
                    "X",
                    "It is X.",
                )
                return


class Examples(Struct, frozen=True):
    """The end of the system prompt, and the finished exchanges that follow it."""

    prompt: str = ""
    messages: Sequence[Message] = ()


def examples(tools: Sequence[Tool]) -> Examples:
    """The same tools always give the same examples."""
    usable = [
        tool
        for tool in tools
        if tool.path
        and all(map(_NAME.fullmatch, tool.path.split(".")))
        and tool.server != CLIENT
        and not tool.mark
    ]
    # One listing, since a small model mixes up two. A paged one is misread most often.
    listings = [tool for tool in usable if row_fields(tool) and not _required(tool)]
    listings.sort(key=lambda tool: page_items(tool) is None)
    shown = [*(_row_examples(listings[0]) if listings else ()), *_lookup_examples(usable)]
    if not shown:
        return Examples(_FORM.format(usable[0].call_name) if usable else "")
    messages: list[Message] = []
    for example in shown:
        messages += [
            {"role": "user", "content": example.question},
            script_message("example", example.script),
            {"role": "tool", "content": example.output},
            {"role": "assistant", "content": example.answer},
        ]
    return Examples(_MADE_UP.format(len(shown)), messages)
