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
_SAMPLES = {"str": '"A1"', "int": "7", "float": "7", "bool": "True"}


class _Example(Struct, frozen=True):
    question: str
    script: str
    output: str
    answer: str


def _spoken(name: str) -> str:
    return " ".join(word for word in words(name) if word not in _VERBS) or "rows"


def _required(tool: Tool) -> list[Parameter]:
    listed = tool.parameters.listed
    return [p for p in listed if (p.required or p.constrained) and not p.gets_default]


def _choice(kind: Type) -> str | None:
    """The last allowed value, if it is spelled like a name."""
    values = [option.text.strip("'") for option in kind.options if option.text.startswith("'")]
    return values[-1] if values and _NAME.fullmatch(values[-1]) else None


def _is_id(field: Field) -> bool:
    return words(field.name)[-1] == "id"


def _row_examples(tool: Tool) -> Iterator[_Example]:
    """The common ways to reduce rows to an answer, for the kinds of field that the rows have."""
    fields = [f for f in row_fields(tool) if f.required and _NAME.fullmatch(f.name)]
    fields = [f for f in fields if not _is_id(f) and f.name not in tool.parameters.wires]
    texts = [f.name for f in fields if f.type == Type("scalar", "str")]
    numbers = [f for f in fields if f.type.text in ("int", "float") or f.type.format == "decimal"]

    def fetch(*arguments: str) -> str:
        if page_items(tool):
            return f"rows = paginate({', '.join([tool.call_name, *arguments])})\n"
        return f"rows = {tool.called_with(', '.join(arguments))}\n"

    noun = some = _spoken(tool.name)
    every = narrowed = fetch()
    for parameter in tool.parameters.listed:
        if _NAME.fullmatch(parameter.python or "") and (value := _choice(parameter.type)):
            some, narrowed = f"{value} {noun}", fetch(f'{parameter.python}="{value}"')
            break
    if texts:
        key, spoken = texts[0], _spoken(texts[0])
        yield _Example(
            f"Which {spoken} has the most {some}?",
            f"from collections import Counter\n{narrowed}"
            f'print(Counter(r["{key}"] for r in rows).most_common(1))',
            "[('X', N)]",
            f"X has the most {some}.",
        )
    if numbers:
        key, spoken = numbers[0].name, _spoken(numbers[0].name)
        number = f'float(r["{key}"])' if numbers[0].type.format else f'r["{key}"]'
        yield _Example(
            f"Which of the {noun} has the highest {spoken}?",
            f"{every}print(max(rows, key=lambda r: {number}))",
            f"{{'id': 'X', '{key}': N}}",
            f"X has the highest {spoken}, N.",
        )
        yield _Example(
            f"What is the sum of {spoken} of the {some}?",
            f"{narrowed}print(round(sum({number} for r in rows), 2))",
            "N",
            "The sum is N.",
        )
    if texts:
        key, spoken = texts[-1], _spoken(texts[-1])
        yield _Example(
            f"How many {some} have the {spoken} X?",
            f'{narrowed}print(len([r for r in rows if r["{key}"] == "X"]))',
            "N",
            f"N {some} have the {spoken} X.",
        )


def _arguments(tool: Tool) -> dict[str, str] | None:
    """Made-up values for the required parameters, or None if one is not a plain value."""
    arguments = {}
    for parameter in _required(tool):
        choice = _choice(parameter.type)
        value = f'"{choice}"' if choice else _SAMPLES.get(parameter.type.text)
        if not value or not _NAME.fullmatch(name := parameter.python or ""):
            return None
        arguments[name] = value
    return arguments


def _lookup_example(tools: Sequence[Tool]) -> Iterator[_Example]:
    """One call, or two if the first's result has the id that another tool takes."""
    callable_ = [(tool, given) for tool in tools if (given := _arguments(tool))]
    callable_.sort(key=lambda each: len(each[1]))
    by_id = {name: tool for tool, given in callable_ if len(given) == 1 for name in given}

    def call(tool: Tool, given: dict[str, str]) -> tuple[str, str]:
        about = " and ".join(f"{_spoken(name)} {value}" for name, value in given.items())
        return about, tool.called_with(", ".join(f"{k}={v}" for k, v in given.items()))

    for tool, given in callable_[:1]:
        about, source = call(tool, given)
        yield _Example(
            f"Look up the {_spoken(tool.name)} for {about}.", f"print({source})", "X", "It is X."
        )
    for tool, given in callable_:
        for field in filter(_is_id, tool.returns.fields):
            if field.name not in given and field.name != "id" and (other := by_id.get(field.name)):
                about, source = call(tool, given)
                second = other.called_with(f'{field.name}=first["{field.name}"]')
                yield _Example(
                    f"Tell me about the {_spoken(other.name)} of {about}.",
                    f"first = {source}\nprint({second})",
                    "X",
                    "It is X.",
                )
                return


def examples(tools: Sequence[Tool]) -> list[Message]:
    """A few finished exchanges. The same tools always give the same ones."""
    usable = [
        tool
        for tool in tools
        if tool.path
        and all(map(_NAME.fullmatch, tool.path.split(".")))
        and tool.server != CLIENT
        and not tool.mark
    ]
    listings = [tool for tool in usable if not _required(tool) and row_fields(tool)]
    listings.sort(key=lambda tool: page_items(tool) is None)
    shown = [*_lookup_example(usable), *(_row_examples(listings[0]) if listings else ())]
    messages: list[Message] = []
    for example in shown:
        messages += [
            {"role": "user", "content": example.question},
            script_message("example", example.script),
            {"role": "tool", "content": example.output},
            {"role": "assistant", "content": example.answer},
        ]
    return messages
