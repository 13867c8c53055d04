"""Refuses the obvious before a script runs, and finds the names that it needs."""

from toolcell.broker import Program
from toolcell.broker.errand import Ended
from toolcell.catalog import Catalog, NoSuchTool
from toolcell.contract import Error
from toolcell.script import Reference, Script, check_imports
from toolcell.service.toolbox import prepare_skill

_HELPERS = frozenset(
    {"call_tool", "paginate", "search_tools", "describe_tool", "get_run", "ToolError", "ToolDenied"}
)
# Each miss costs a search for the nearest name, and one is enough to fail a script.
_MOST_MISSES = 20


def _skills_in(script: Script, catalog: Catalog) -> dict[str, Script]:
    found: dict[str, Script] = {}
    unread = [script]
    while unread:
        for name in sorted((unread.pop().words & catalog.skills.keys()) - found.keys()):
            found[name] = prepare_skill(catalog.skills[name].source)
            unread.append(found[name])
    return found


def _refusal(reference: Reference, error: NoSuchTool, line: int | None) -> Error | None:
    unknown_name = reference.via == "bare" and error.cause in ("denied", "missing")
    if error.cause == "down" or (unknown_name and (error.cause == "missing" or not error.server)):
        return None  # It fails where it is reached, as a ToolError or a NameError.
    return Error("denied" if error.cause == "denied" else "tool", str(error), line, hint=error.hint)


def inspect(script: Script, catalog: Catalog) -> Program:
    """Raises Ended. The broker refuses all of this again, however a name was computed."""
    if script.imports and (error := check_imports(script, catalog.policy.imports)):
        raise Ended(error)
    skills = _skills_in(script, catalog)
    tools: set[str] = set()
    writes: set[str] = set()
    misses = 0
    for part in (script, *skills.values()):
        tools |= part.words & catalog.bare.keys()
        for reference in part.references:
            via, name = reference.via, reference.name
            line = reference.line if part is script else None
            if via == "bare" and name not in tools and (name in _HELPERS or name in skills):
                continue
            if misses > _MOST_MISSES or (via, name) == ("mcp", "call_tool"):
                continue
            try:
                tool = catalog.resolve(via, name)
            except NoSuchTool as missed:
                misses += 1
                if error := _refusal(reference, missed, line):
                    raise Ended(error) from None
                if via == "bare" and missed.cause == "down":
                    tools.add(name)
                continue
            if tool.rule.access == "write":
                writes.add(name)
                if catalog.read_only:
                    message = f"{tool.server}.{tool.name} is a write, and the mode is read"
                    raise Ended(Error("denied", message, line))
    return Program(
        tools=tuple(sorted(tools)),
        servers=tuple(catalog.servers) if "mcp" in script.words or skills else (),
        writes=frozenset(writes),
        skills={name: catalog.skills[name].source for name in skills},
    )
