"""`toolcell init`: write a first policy from what the servers list."""

import glob
import textwrap
from collections.abc import Iterator, Sequence

import tomli_w

from toolcell.contract import ToolSpec
from toolcell.policy.document import ServerTable
from toolcell.policy.globs import is_visible
from toolcell.policy.lock import Listings
from toolcell.policy.mcp_config import DraftServers as DraftServers
from toolcell.policy.mcp_config import read_mcp_config as read_mcp_config
from toolcell.policy.model import MAX_TOOL_NAME

Outline = DraftServers  # its name in 0.1

_PREAMBLE = """\
# A draft: review it before you use or commit it. Whatever is not listed is denied.
#
# A tool is under `read` only because its server calls it read-only, which is a claim and no
# proof. Reads run without approval. Every other tool is under `write`, where each call waits
# for an approver. Move tools between the lists, and delete those that scripts do not need.
# Then run `toolcell check` and `toolcell lock` on this file."""


def draft(outline: DraftServers, listings: Listings) -> str:
    """The text of a policy. A server that is missing from `listings` gets no tools."""
    lines = [_PREAMBLE]
    if outline.variables:
        lines += ["#", "# Set these environment variables:"]
        lines += [f"#   {name}, for {key}" for name, key in sorted(outline.variables.items())]
    lines += ["", "version = 1"]
    for name, table in outline.servers.items():
        lines += ["", f"[servers.{name}]", *_connection_lines(table)]
        if name in listings:
            lines += _tool_lines(outline, listings[name])
        else:
            lines += ["# Its tools could not be listed. Name them here.", "read = []", "write = []"]
    return "\n".join(lines) + "\n"


def _string(text: str) -> str:
    return tomli_w.dumps({"_": text}).removeprefix("_ = ").removesuffix("\n")


def _connection_lines(table: ServerTable) -> Iterator[str]:
    if table.command:
        yield f"command = [{', '.join(map(_string, table.command))}]"
    for key, text in (("url", table.url), ("transport", table.transport), ("cwd", table.cwd)):
        if text:
            yield f"{key} = {_string(text)}"
    for key, values in (("env", table.env), ("headers", table.headers)):
        for name, value in values.items():
            yield f"{key}.{tomli_w.dumps({name: value})}".removesuffix("\n")


def _comment(outline: DraftServers, description: str) -> str:
    if outline.mentions_secret(description):
        return ""
    printable = "".join(each if each.isprintable() else " " for each in description[:400])
    short = textwrap.shorten(printable.partition(". ")[0], 64, placeholder="...")
    return f"  # {short}" if short else ""


def _tool_lines(outline: DraftServers, specs: Sequence[ToolSpec]) -> Iterator[str]:
    valid = [
        s for s in specs if is_visible(s.name) and 0 < len(glob.escape(s.name)) <= MAX_TOOL_NAME
    ]
    if len(valid) < len(specs):
        yield f"# Left out for an empty, overlong or unprintable name: {len(specs) - len(valid)}."
    writes = {spec.name: spec for spec in valid if not _claims_to_read(spec)}
    reads = {spec.name: spec for spec in valid if spec.name not in writes}
    for key, tools in (("read", reads), ("write", writes)):
        items = [
            f"    {_string(glob.escape(name))},{_comment(outline, tools[name].description)}"
            for name in sorted(tools)
        ]
        yield from [f"{key} = [", *items, "]"] if items else [f"{key} = []"]


def _claims_to_read(spec: ToolSpec) -> bool:
    hints = spec.annotations
    return hints.get("readOnlyHint") is True and hints.get("destructiveHint") is not True
