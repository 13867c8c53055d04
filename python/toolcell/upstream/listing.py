"""Read a server's tools, within bounds, and keep the usable ones."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
from mcp.shared.inbound import (
    MCP_NAME_HEADER,
    encode_header_value,
    find_invalid_x_mcp_header,
    mcp_param_headers,
    x_mcp_header_map,
)
from msgspec import Raw, Struct

from toolcell.contract import MAX_NESTING, ToolSpec, nests_deeper
from toolcell.limits import MIB, show_size
from toolcell.masking import Masker
from toolcell.upstream.errors import TooLarge, Unanswered
from toolcell.upstream.link import Link
from toolcell.upstream.messages import Response, decode, result_of

MAX_TOOLS = 10_000
MAX_PAGES = 1000
MAX_LISTING = 32 * MIB


class _Page(Struct, rename="camel"):
    tools: list[Raw]
    next_cursor: str | None = None


class _Definition(Struct, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    output_schema: Any = None
    annotations: Any = None


_PAGE = msgspec.json.Decoder(Response[_Page])
_DEFINITION = msgspec.json.Decoder(_Definition)


class Listing(Struct, frozen=True):
    """A server's tools by name. `skipped` says what was wrong with each of the others.

    It was parsed from `definitions`, with `secrets` masked.
    """

    definitions: list[Raw]
    stateless: bool
    secrets: frozenset[str]
    tools: dict[str, ToolSpec]
    mirrored: dict[str, dict[tuple[str, ...], str]]
    skipped: list[str]

    def is_wrapped(self, tool: str) -> bool:
        """Whether the tool's structured content is an SDK's wrapper around the real value."""
        spec = self.tools.get(tool)
        properties = spec.output_schema.get("properties") if spec and spec.output_schema else None
        return isinstance(properties, dict) and list(properties) == ["result"]

    def routing_headers(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, str]:
        """The headers in which the stateless protocol repeats parts of a call."""
        mirrored = mcp_param_headers(self.mirrored.get(tool, {}), arguments)
        return {MCP_NAME_HEADER: encode_header_value(tool), **mirrored}


def _spec(source: bytes) -> ToolSpec:
    tool = _DEFINITION.decode(source)
    if nests_deeper([tool.input_schema, tool.output_schema, tool.annotations], MAX_NESTING):
        raise ValueError(f"{tool.name} is nested more than {MAX_NESTING} deep")
    return ToolSpec(
        name=tool.name,
        description=tool.description or "",
        input_schema=tool.input_schema or {},
        output_schema=tool.output_schema if isinstance(tool.output_schema, dict) else None,
        annotations=tool.annotations if isinstance(tool.annotations, dict) else {},
    )


def parse_tools(definitions: list[Raw], stateless: bool, masker: Masker) -> Listing:
    listing = Listing(definitions, stateless, masker.secrets, {}, {}, [])
    disputed = set()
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
            disputed.add(spec.name)
    for name in sorted(disputed):
        del listing.tools[name]
        listing.skipped.append(f"{name} has two different definitions")
    return listing


async def _fetch(link: Link) -> list[Raw]:
    definitions: list[Raw] = []
    cursors: set[str] = set()
    params: dict[str, str] = {}
    room = MAX_LISTING
    while True:
        frame = await link.request("tools/list", params, cap=room)
        room -= len(frame)
        page = result_of(decode(frame, _PAGE))
        definitions += page.tools
        if room < 0:
            raise TooLarge
        if len(definitions) > MAX_TOOLS:
            raise Unanswered(f"lists more than {MAX_TOOLS:,} tools")
        if not page.next_cursor:
            return definitions
        if page.next_cursor in cursors or len(cursors) + 1 >= MAX_PAGES:
            raise Unanswered("pages its list of tools without end")
        cursors.add(page.next_cursor)
        params = {"cursor": page.next_cursor}


async def list_tools(link: Link, known: Listing | None, masker: Masker) -> Listing:
    """The server's tools: `known` itself if no byte of them differs. Raises UpstreamError."""
    try:
        definitions = await _fetch(link)
    except TooLarge:
        raise Unanswered(f"lists more than {show_size(MAX_LISTING)} of tools") from None
    stateless = link.envelope is not None
    if known and known.stateless == stateless and known.definitions == definitions:
        return known
    return await asyncio.to_thread(parse_tools, definitions, stateless, masker)
