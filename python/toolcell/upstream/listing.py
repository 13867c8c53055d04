"""Read a server's tools, within bounds, and keep the usable ones."""

import asyncio
import contextlib
import functools
import time
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct

from toolcell.contract import MAX_NESTING, ToolSpec, nests_deeper
from toolcell.limits import MIB, show_size
from toolcell.masking import Masker
from toolcell.upstream.connection import Connection, Mirrored, retry_read
from toolcell.upstream.errors import (
    ConnectionLost,
    RateLimited,
    TooLarge,
    Unanswered,
    Unreachable,
    UpstreamError,
)
from toolcell.upstream.messages import RpcResponse, decode, result_of

MAX_TOOLS = 10_000
MAX_PAGES = 1000
MAX_LISTING = 32 * MIB
# The most of a `ttlMs` that is honoured, in seconds: listing also shows that a server is up.
MAX_FRESH = 60.0

_WAIT_FOR_PAGES = 15.0
# Failures that do not show that the server rejects the cursor.
_NO_VERDICT = (ConnectionLost, RateLimited, TooLarge, Unreachable)


class _ToolsPage(Struct, rename="camel"):
    tools: list[Raw]
    next_cursor: str | None = None
    ttl_ms: Any = None


class _Named(Struct):
    name: str


class _ToolDefinition(Struct, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: Any = None
    annotations: Any = None
    execution: Any = None


_PAGE = msgspec.json.Decoder(RpcResponse[_ToolsPage])
_NAME = msgspec.json.Decoder(_Named)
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


def _names(definitions: list[Raw]) -> set[str]:
    names = set()
    for definition in definitions:
        with contextlib.suppress(Unanswered):
            names.add(decode(bytes(definition), _NAME).name)
    return names


def _continues(page: _ToolsPage, definitions: list[Raw]) -> bool:
    if not page.tools:
        return bool(page.next_cursor)
    return not _names(page.tools) <= _names(definitions)


async def _fetch(connection: Connection) -> tuple[list[Raw], float]:
    """The definitions on all pages, and the seconds for which the server calls them fresh.

    An empty cursor is valid, but some servers send it to mean the end. It is followed, and taken
    for the end if that brings an error, or only tools that are already listed.
    """
    definitions: list[Raw] = []
    cursors: set[str] = set()
    cursor: str | None = None
    remaining, fresh_ms = MAX_LISTING, MAX_FRESH * 1000
    wait_until = time.monotonic() + _WAIT_FOR_PAGES
    for _ in range(MAX_PAGES):
        params = {} if cursor is None else {"cursor": cursor}
        send = functools.partial(connection.request, "tools/list", params, cap=remaining)
        try:
            # Starting again from the first page might meet the same rate limit each time.
            frame = await (retry_read(send, wait_until) if params else send())
            page = result_of(decode(frame, _PAGE))
        except UpstreamError as error:
            if cursor != "" or isinstance(error, _NO_VERDICT):
                raise
            return definitions, fresh_ms / 1000
        if cursor == "" and not await asyncio.to_thread(_continues, page, definitions):
            return definitions, fresh_ms / 1000
        remaining -= len(frame)
        definitions += page.tools
        fresh_ms = min(fresh_ms, max(page.ttl_ms, 0) if isinstance(page.ttl_ms, int | float) else 0)
        if remaining < 0:
            raise TooLarge
        if len(definitions) > MAX_TOOLS:
            raise Unanswered(f"lists more than {MAX_TOOLS:,} tools")
        if (cursor := page.next_cursor) is None:
            return definitions, fresh_ms / 1000
        if cursor and cursor in cursors:
            break
        cursors.add(cursor)
    raise Unanswered("never reaches the last page of its list of tools")


async def list_tools(
    connection: Connection, known: ToolListing | None, masker: Masker
) -> tuple[ToolListing, float]:
    """The server's tools, `known` itself if unchanged, and the seconds that they stay fresh.

    Raises UpstreamError.
    """
    try:
        definitions, fresh_for = await _fetch(connection)
    except TooLarge:
        raise Unanswered(f"lists more than {show_size(MAX_LISTING)} of tools") from None
    stateless = connection.stateless_meta is not None
    if known and known.stateless == stateless and known.definitions == definitions:
        return known, fresh_for
    return await asyncio.to_thread(parse_tools, definitions, stateless, masker), fresh_for
