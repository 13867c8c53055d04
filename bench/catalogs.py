"""Made-up catalogs of any size, written the way business MCP servers describe their tools.

`listings(16)` is two resources of one server. Larger ones add resources, then servers, then
regional copies of those servers. The same size always gives the same tools.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any

from toolcell.contract import ToolSpec
from toolcell.policy import Policy, parse_policy

Schema = dict[str, Any]

RESOURCES = {
    "shop": "order customer product shipment coupon",
    "crm": "contact deal lead campaign meeting",
    "billing": "invoice subscription payment payout dispute",
    "support": "ticket article macro survey escalation",
    "tracker": "issue project milestone sprint release",
    "people": "employee candidate interview timesheet expense",
    "warehouse": "supplier pallet transfer stocktake location",
    "monitoring": "alert incident dashboard monitor deployment",
}
STATES = ("draft", "open", "on_hold", "closed", "cancelled")
READS = ("get_*", "list_*", "search_*")


def _field(kind: str, description: str, **rules: Any) -> Schema:
    return {"type": kind, "description": description, **rules}


def _object(required: Sequence[str], **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _tools(thing: str, typed: bool) -> Iterator[ToolSpec]:
    key = f"{thing}_id"
    which = {key: _field("string", f"The id of the {thing}, such as '{thing[:3]}_8f21c'.")}
    status = _field("string", f"The status of the {thing}.", enum=list(STATES))
    owner = _field("string", f"The id of the user who is responsible for the {thing}.")
    tags = _field("array", "Labels to attach, replacing any others.", items={"type": "string"})
    limit = _field("integer", "How many results to return.", default=50, minimum=1, maximum=200)
    cursor = _field("string", "The next_cursor of the previous page. Omit it for the first page.")
    record = _object(
        ("id", "name", "status", "created_at"),
        id=_field("string", f"The id of the {thing}."),
        name=_field("string", "Its display name."),
        status=_field("string", "Its current status."),
        created_at=_field("string", "When it was created, in UTC."),
    )
    page = _object(
        ("items", "next_cursor"),
        items={"type": "array", "items": record},
        next_cursor={"type": ["string", "null"], "description": "Null on the last page."},
    )

    def tool(name: str, about: str, inputs: Schema, output: Schema | None = None) -> ToolSpec:
        return ToolSpec(
            name=name,
            description=about,
            input_schema=inputs,
            output_schema=output if typed else None,
        )

    yield tool(
        f"get_{thing}",
        f"Get one {thing} by its id, with its status and owner.",
        _object((key,), **which, include_notes=_field("boolean", "Also return its notes.")),
        record,
    )
    yield tool(
        f"list_{thing}s",
        f"List {thing}s, newest first. Results are paged.",
        _object(
            (),
            status=status,
            owner_id=owner,
            created_after=_field("string", "Only those created after this day.", format="date"),
            limit=limit,
            cursor=cursor,
        ),
        page,
    )
    yield tool(
        f"search_{thing}s",
        f"Find {thing}s whose name or notes contain the given words.",
        _object(("query",), query=_field("string", "Words to look for, in any case."), limit=limit),
        page,
    )
    yield tool(
        f"create_{thing}",
        f"Create a new {thing} as a draft, and return it.",
        _object(
            ("name",),
            name=_field("string", f"A display name for the {thing}.", maxLength=200),
            owner_id=owner,
            tags=tags,
        ),
        record,
    )
    yield tool(
        f"update_{thing}",
        f"Change an existing {thing}. Fields that are left out keep their values.",
        _object((key,), **which, status=status, owner_id=owner, tags=tags),
        record,
    )
    yield tool(
        f"delete_{thing}",
        f"Delete the {thing} for good. This cannot be undone.",
        _object((key,), **which, reason=_field("string", "Why, for the audit log.")),
    )
    yield tool(
        f"add_{thing}_note",
        f"Add a note to the {thing} and notify its owner.",
        _object(
            (key, "text"),
            **which,
            text=_field("string", "The body of the note, in Markdown."),
            internal=_field("boolean", "Hide the note from people outside the team.", default=True),
        ),
    )
    yield tool(
        f"get_{thing}_history",
        f"Get the changes made to the {thing}, with who made them and when.",
        _object(
            (key,), **which, since=_field("string", "The first day to include.", format="date")
        ),
    )


def _endless(typed: bool) -> Iterator[tuple[str, ToolSpec]]:
    for region in count(1):
        for server, things in RESOURCES.items():
            for thing in things.split():
                for spec in _tools(thing, typed):
                    yield (server if region == 1 else f"{server}{region}"), spec


def listings(tools: int, *, typed: bool = False) -> dict[str, list[ToolSpec]]:
    """`tools` tools by server, 40 to a server. `typed` adds output schemas."""
    found: dict[str, list[ToolSpec]] = {}
    for server, spec in islice(_endless(typed), tools):
        found.setdefault(server, []).append(spec)
    return found


def policy_for(servers: Mapping[str, object], *, engine: str = "wasm") -> Policy:
    """A policy that allows all of those tools. Nothing listens at its address."""
    tables = (
        f'[servers.{server}]\nurl = "http://127.0.0.1:9/mcp"\nread = {list(READS)}\n'
        'write = ["create_*", "update_*", "delete_*", "add_*"]\n'
        for server in servers
    )
    return parse_policy(f'version = 1\nengine = "{engine}"\n{"".join(tables)}')
