"""The retail tools by name: their schemas, and one call as one transaction."""

import inspect
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from bench.tau2 import reads, writes
from bench.tau2.data import Outcome, Reply, Task
from bench.tau2.database import Database, Rejected, Shop
from toolcell.contract import ToolSpec

_TOOLS: dict[str, Callable[..., Any]] = {
    tool.__name__: tool for tool in (*reads.TOOLS, *writes.TOOLS)
}
_ARGUMENTS = {
    name: msgspec.defstruct(
        name,
        [(p.name, p.annotation) for p in list(inspect.signature(tool).parameters.values())[1:]],
        forbid_unknown_fields=True,
    )
    for name, tool in _TOOLS.items()
}


def specs() -> list[ToolSpec]:
    found = []
    for name, tool in _TOOLS.items():
        schema = msgspec.json.schema(_ARGUMENTS[name])["$defs"][name]
        del schema["title"]
        found.append(ToolSpec(name=name, description=tool.__doc__ or "", input_schema=schema))
    return found


def call(db: Database, name: str, arguments: Mapping[str, Any]) -> Reply:
    if name not in _TOOLS:
        return Reply(name, error=f"There is no tool {name}")
    try:
        checked = msgspec.structs.asdict(msgspec.convert(arguments, _ARGUMENTS[name]))
        with db.connection:
            value = _TOOLS[name](db, **checked)
    except (Rejected, msgspec.ValidationError) as error:
        return Reply(name, error=str(error))
    return Reply(name, result=value if isinstance(value, str) else json.dumps(value))


def work_out(shop: Shop, task: Task) -> Outcome:
    """Make the task's reference calls on a fresh copy, with no server or sandbox in between."""
    session = uuid.uuid4().hex
    db = shop.open(session)
    try:
        replies = [call(db, action.name, action.arguments) for action in task.actions]
        return Outcome(task.id, replies, shop.changes(session))
    finally:
        shop.end(session)
