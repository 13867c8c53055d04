"""The options, and the kinds of value, that several commands share."""

import contextlib
import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from toolcell.cli.terminal import one_line
from toolcell.contract import Label
from toolcell.limits import parse_duration, parse_size

F = TypeVar("F", bound=Callable[..., Any])


def _kind(name: str, parse: Callable[[str], Any]) -> Any:
    class Kind(click.ParamType):  # type: ignore[type-arg]
        def convert(self, value: Any, param: Any, ctx: Any) -> Any:
            try:
                return parse(value) if isinstance(value, str) else value
            except ValueError as error:
                self.fail(one_line(str(error)), param, ctx)

    Kind.name = name
    return Kind()


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("is not UTF-8 text; check the terminal's locale") from None
    return value


def _label(value: str) -> str:
    try:
        msgspec.convert(_text(value), Label)
    except msgspec.ValidationError:
        raise ValueError("expected 1 to 256 characters on one line") from None
    return value


def _pair(value: str) -> tuple[str, str]:
    name, equals, rest = _text(value).partition("=")
    if not name or not equals:
        raise ValueError(f"expected NAME=VALUE, got {value[:40]!r}")
    return name, rest


def _json_pair(value: str) -> tuple[str, Any]:
    name, text = _pair(value)
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        parsed = msgspec.json.decode(text)
        # An id such as 12e45 must not turn into a number.
        if not isinstance(parsed, float) or "e" not in text.lower():
            return name, parsed
    return name, text


def _moment(value: str) -> datetime:
    with contextlib.suppress(ValueError):
        if (moment := datetime.fromisoformat(value)).tzinfo is not None:
            return moment
    raise ValueError(
        f"expected a time with its zone, such as 2026-01-31T09:00:00Z, got {json.dumps(value[:40])}"
    )


TEXT = _kind("text", _text)
LABEL = _kind("name", _label)
PAIR = _kind("name=value", _pair)
JSON_PAIR = _kind("name=value", _json_pair)
MOMENT = _kind("time", _moment)
DURATION = _kind("duration", parse_duration)
RETENTION = _kind("duration", lambda text: None if text == "forever" else parse_duration(text))
SIZE = _kind("size", parse_size)
POSITIVE = click.IntRange(min=1)
PATH = click.Path(path_type=Path, readable=False)
MODE = click.Choice(["write", "read", "dry_run"])


def setting(flag: str, *names: str, **details: Any) -> Callable[[F], F]:
    """An option that is also a variable: `--max-runs` is TOOLCELL_MAX_RUNS."""
    variable = "TOOLCELL_" + flag.removeprefix("--").replace("-", "_").upper()
    details = {"envvar": variable, "show_envvar": True, "show_default": True, **details}
    return click.option(flag, *names, **details)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several options as one decorator, in the order of --help."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def typed(name: str) -> bool:
    """Whether a parameter was on the command line, and not from a variable or a default."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.COMMANDLINE


def policy_option(help: str, *, required: bool = False) -> Callable[[F], F]:
    return setting("--policy", "-p", type=PATH, required=required, help=help)


store_option = setting(
    "--store",
    metavar="URL",
    help="Where records are kept: sqlite:///PATH or postgresql://...  "
    "The default is a file in your data folder.",
)
json_option = click.option("--json", "json_output", is_flag=True, help="Print JSON.")
session_option = click.option(
    "--session", type=LABEL, help="The conversation's id, for the policy's bindings and flows."
)
caller_options = together(
    click.option("--tenant", type=LABEL, help="Act for this tenant."),
    click.option("--subject", type=LABEL, help="Act as this user."),
    click.option("--claim", "claims", type=JSON_PAIR, multiple=True, help="A claim to bind."),
)
