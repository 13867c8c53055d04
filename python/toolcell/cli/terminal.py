"""Print text from scripts, tools and models with its control characters escaped."""

import json
import re
from collections.abc import Sequence

import click
import msgspec

# A carriage return on its own would let a script write over what is already on the line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")
_BEYOND_ASCII = re.compile(r"[^\n -~]")


def _escape(character: str) -> str:
    return ascii(character)[1:-1]


def escape_controls(text: str) -> str:
    """Escape every control character but line breaks and tabs."""
    return _CONTROLS.sub(lambda found: _escape(found[0]), text)


def one_line(text: str) -> str:
    """Escape everything unprintable, including line breaks and bidirectional marks."""
    return _BEYOND_ASCII.sub(
        lambda found: found[0] if found[0].isprintable() else _escape(found[0]), text
    ).replace("\n", r"\n")


def indented(text: str, margin: str = "  ") -> str:
    """Start each line with `margin`, so that untrusted text cannot imitate our own output."""
    lines = text.replace("\r\n", "\n").strip("\n").expandtabs(4).split("\n")
    return "\n".join((margin + one_line(line)).rstrip() for line in lines)


def as_json(value: object, *, indent: int = 2) -> str:
    """Valid JSON, with unprintable characters escaped."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return _BEYOND_ASCII.sub(
        lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text
    )


def print_json(value: object) -> None:
    """JSON is UTF-8 whatever the locale."""
    click.echo(as_json(value).encode())


def print_note(message: str, *, colour: str | None = None) -> None:
    """Print one line on standard error, so that it stays out of the command's output."""
    click.secho(one_line(message), err=True, fg=colour)


def warn(message: str) -> None:
    print_note(f"Warning: {message}", colour="yellow")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned columns. Nothing is cut to fit, so an id can always be copied."""
    cells = [[one_line("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
