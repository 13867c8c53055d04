"""Read a server's tools, within bounds, and keep the usable ones."""

import asyncio
import functools
import time
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct

from toolcell.contract import MAX_NESTING, ToolSpec, nests_deeper
from toolcell.limits import MIB, show_size
from toolcell.masking import Masker
from toolcell.upstream.connection import Connection, Mirrored
from toolcell.upstream.errors import TooLarge, Unanswered
from toolcell.upstream.messages import RpcResponse, decode, result_of
from toolcell.upstream.retries import retry_read

MAX_TOOLS = 10_000
MAX_PAGES = 1000
MAX_LISTING = 32 * MIB

_WAIT_FOR_PAGES = 15.0


class _ToolsPage(Struct, rename="camel"):
    tools: list[Raw]
    next_cursor: str | None = None


class _ToolDefinition(Struct, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: Any = None
    annotations: Any = None
    execution: Any = None


_PAGE = msgspec.json.Decoder(RpcResponse[_ToolsPage])
_DEFINITION = msgspec.json.Decoder(_ToolDefinition)


class ToolListing(Struct, frozen=True):
    """A server's tools by name, as parsed from `definitions` with `secrets` masked."""

    definitions: list[Raw]
    stateless: bool
    secrets: frozenset[str]
    tools: dict[str, ToolSpec] = {}
    mirrored: dict[str, Mirrored] = {}
    wrapped: set[str] = set()
    """Tools whose structured content is an SDK's `{"result": ...}` around the real value."""
    skipped: list[str] = []
    """What was wrong with each tool that was left out."""


def _spec(source: bytes) -> ToolSpec:
    tool = _DEFINITION.decode(source)
    if nests_deeper([tool.input_schema, tool.output_schema, tool.annotations], MAX_NESTING):
        raise ValueError(f"{tool.name} is nested more than {MAX_NESTING} deep")
    execution = tool.execution if isinstance(tool.execution, dict) else {}
    return ToolSpec(
        name=tool.name,
        description=tool.description or "",
        input_schema=tool.input_schema or {},
        output_schema=tool.output_schema if isinstance(tool.output_schema, dict) else None,
        annotations=tool.annotations if isinstance(tool.annotations, dict) else {},
        task_only=True if execution.get("taskSupport") == "required" else UNSET,
    )


def parse_tools(definitions: list[Raw], stateless: bool, masker: Masker) -> ToolListing:
    from mcp.shared.inbound import find_invalid_x_mcp_header, x_mcp_header_map  # slow to import

    listing = ToolListing(definitions, stateless, masker.secrets)
    conflicting = set()
    for number, definition in enumerate(definitions, 1):
        source = masker.json(bytes(definition))
        try:
            spec = _spec(source)
            if stateless and b"x-mcp-header" in source:
                if problem := find_invalid_x_mcp_header(spec.input_schema):
                    raise ValueError(f"{spec.name}: {problem}")
                listing.mirrored[spec.name] = x_mcp_header_map(spec.input_schema)
        except (ValueError, TypeError, msgspec.DecodeError, RecursionError) as error:
            listing.skipped.append(f"tool {number}: {error}")
            continue
        if listing.tools.setdefault(spec.name, spec) != spec:
            conflicting.add(spec.name)
    for name in sorted(conflicting):
        del listing.tools[name]
        listing.skipped.append(f"{name} has two different definitions")
    for name, spec in listing.tools.items():
        properties = (spec.output_schema or {}).get("properties")
        if isinstance(properties, dict) and list(properties) == ["result"]:
            listing.wrapped.add(name)
    return listing


async def _fetch(connection: Connection) -> list[Raw]:
    definitions: list[Raw] = []
    cursors: set[str] = set()
    params: dict[str, str] = {}
    remaining = MAX_LISTING
    wait_until = time.monotonic() + _WAIT_FOR_PAGES
    while True:
        send = functools.partial(connection.request, "tools/list", params, cap=remaining)
        # Starting again from the first page might meet the same rate limit each time.
        frame = await (retry_read(send, wait_until) if params else send())
        remaining -= len(frame)
        page = result_of(decode(frame, _PAGE))
        definitions += page.tools
        if remaining < 0:
            raise TooLarge
        if len(definitions) > MAX_TOOLS:
            raise Unanswered(f"lists more than {MAX_TOOLS:,} tools")
        if not page.next_cursor:
            return definitions
        if page.next_cursor in cursors or len(cursors) + 1 >= MAX_PAGES:
            raise Unanswered("never reaches the last page of its list of tools")
        cursors.add(page.next_cursor)
        params = {"cursor": page.next_cursor}


async def list_tools(
    connection: Connection, known: ToolListing | None, masker: Masker
) -> ToolListing:
    """The server's tools: `known` itself if they are unchanged. Raises UpstreamError."""
    try:
        definitions = await _fetch(connection)
    except TooLarge:
        raise Unanswered(f"lists more than {show_size(MAX_LISTING)} of tools") from None
    stateless = connection.stateless_meta is not None
    if known and known.stateless == stateless and known.definitions == definitions:
        return known
    return await asyncio.to_thread(parse_tools, definitions, stateless, masker)
