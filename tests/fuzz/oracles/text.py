"""A server's text stays text, wherever it is shown."""

import ast
import contextlib
import io
import re

import click

from toolcell.cli.results import print_result

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def check_printable(text, place):
    found = _CONTROL.search(text.replace("\r\n", "\n"))
    assert not found, f"text: {found[0]!r} in {place}"


def check_terminal(result):
    for as_json in (False, True):
        screen = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
        # With colour on, click leaves escape sequences in, as it does for a terminal.
        with (
            contextlib.redirect_stdout(screen),
            contextlib.redirect_stderr(screen),
            click.Context(click.Command("run"), color=True),
        ):
            print_result(result, [], json_output=as_json)
        screen.flush()
        ours = re.sub(r"\x1b\[(0|31|33)m", "", screen.buffer.getvalue().decode())
        check_printable(ours, "the terminal")


def check_stubs(stubs):
    """They parse, and hold nothing that would run."""
    check_printable(stubs, "the stubs")
    for node in ast.walk(ast.parse(stubs)):
        if isinstance(node, ast.Call):
            assert ast.unparse(node.func) == "TypedDict", f"text: a stub calls {ast.unparse(node)}"
        if isinstance(node, ast.FunctionDef):
            assert "injected" not in node.name, "text: a description became a function"


def check_prompt(prompt):
    check_printable(prompt, "the prompt")
    injected = re.search(r"^\s*(def )?injected\(|^X-Injected", prompt, re.MULTILINE)
    assert not injected, "text: a server began a line of the prompt"


def check_headers(heard):
    for call in heard:
        assert "x-injected" not in map(str.lower, call.headers), "text: a value became a header"


def check_log(lines):
    for line in lines:
        assert line.isprintable(), f"text: a log line holds {line[:200]!r}"
