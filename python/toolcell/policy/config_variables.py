"""Rewrite the ways in which MCP clients name a variable as a policy's `${NAME}`."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from toolcell.policy.draft_servers import variable_name

Syntax = Literal["braces", "bare", "none"]
"""What a client expands: `${NAME}`, that and `$NAME`, or neither."""

_REFERENCE = re.compile(
    r"\$\{\{\s*+(?:secrets|inputs)\.(?:[\w./-]*/)?(?P<secret>[\w.-]+)\s*+\}\}"
    r"|\$\{(?:(?P<braced>[^${}]*)\})?"
    r"|(?<!\$)\$(?P<bare>[A-Za-z_]\w*)",
    re.ASCII,
)
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_BEFORE_A_VARIABLE = re.compile(r"""[\s=:/,"']?""")
_MEANT_AS_A_VARIABLE = re.compile(r"(?:\w+ |--?[\w-]+=)?\$(?:[A-Z_][A-Z0-9_]*|\{\w+\})(?:/.*)?")


def is_variable_name(text: str) -> bool:
    return bool(re.fullmatch(_NAME, text))


def looks_like_variable(text: str) -> bool:
    """Whether a setting reads as `$NAME` or `${NAME}`, alone or after an option or `Bearer`."""
    return bool(_MEANT_AS_A_VARIABLE.fullmatch(text))


def translate(text: str, syntax: Syntax, workspace: Path, kept: Collection[str] = ()) -> str:
    """A client's setting as a policy writes it. References to the names in `kept` stay text."""

    def rewrite(match: re.Match[str]) -> str:
        if name := match["secret"]:
            return f"${{{name if is_variable_name(name) else variable_name(name)}}}"
        if name := match["bare"]:
            is_variable = syntax == "bare" and name not in kept and _is_expanded(match)
            return f"${{{name}}}" if is_variable else match[0]
        inner = match["braced"] or ""
        expanded = syntax != "none" and inner not in kept and _braced(inner, workspace)
        return expanded or f"${match[0]}"

    return _REFERENCE.sub(rewrite, text)


def _is_expanded(bare: re.Match[str]) -> bool:
    """Gemini keeps a `$NAME` that is not set, so a password such as `pa$sword` works there."""
    before = bare.string[max(bare.start() - 1, 0) : bare.start()]
    conventional = bare["bare"].isupper() and _BEFORE_A_VARIABLE.fullmatch(before)
    return bool(conventional) or bare["bare"] in os.environ


def _braced(inner: str, workspace: Path) -> str | None:
    editor_variables = {
        "workspaceFolder": str(workspace),
        "workspaceRoot": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": "${HOME}",
        "pathSeparator": os.sep,
        "/": os.sep,
    }
    if inner in editor_variables:
        return editor_variables[inner]
    if variable := re.fullmatch(rf"(?:env:)?({_NAME}(?::-.*)?)", inner):
        return f"${{{variable[1]}}}"
    if prompt := re.fullmatch(r"(?:env|input|config|command|workspaceFolder):(.+)", inner):
        return f"${{{variable_name(prompt[1])}}}"
    return None
