"""What a script may ask the host itself: `search_tools`, `describe_tool` and `get_run`."""

from typing import Any

import msgspec

from toolcell.broker.errand import Errand
from toolcell.broker.flows import Flows
from toolcell.catalog import NoSuchTool

_PARAMETER = {"search_tools": "query", "describe_tool": "name", "get_run": "id"}


class BadQuestion(Exception):
    """The message is for the script."""


async def _get_run(errand: Errand, flows: Flows, id: str) -> dict[str, Any]:
    record = await errand.find_run(id, errand.grant)
    if record is None or record.request.policy != errand.policy.name:
        raise BadQuestion(f"you have no run {id[:60]!r}")
    result = record.result
    # Its output can hold whatever it read.
    await flows.mark(record.sources)
    return {
        "id": result.id,
        "status": result.status,
        "stdout": result.stdout,
        "result": result.result,
        "error": result.error,
        "writes": [
            {"tool": f"{call.server}.{call.tool}", "status": call.status}
            for call in result.calls
            if call.access == "write"
        ],
        "applied_by": record.applied_by,
    }


async def answer(
    errand: Errand, flows: Flows, name: str, args: list[Any], kwargs: dict[str, Any]
) -> bytes:
    """Raises BadQuestion or StoreError."""
    if name not in _PARAMETER:
        raise BadQuestion("there is no such helper")
    given = [*args, *(value for key, value in kwargs.items() if key != "limit")]
    limit = kwargs.get("limit", 8)
    if len(given) != 1 or not isinstance(text := given[0], str) or type(limit) is not int:
        raise BadQuestion(f"{name} takes one string: {name}({_PARAMETER[name]})")
    if name == "get_run":
        return msgspec.json.encode(await _get_run(errand, flows, text))
    catalog = errand.catalog()
    if name == "search_tools":
        return msgspec.json.encode(catalog.search(text[:1000], limit=max(1, min(limit, 50))))
    try:
        return msgspec.json.encode(catalog.describe(text[:300]))
    except NoSuchTool as error:
        raise BadQuestion(f"{error} {error.hint or ''}".strip()) from None
