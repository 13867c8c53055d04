"""A server's tool tables, and the one rule that they make for a tool."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Literal

from msgspec import Struct

from toolcell.contract import Access
from toolcell.limits import parse_duration
from toolcell.policy.constraints import Constraint
from toolcell.policy.document import Results, ServerTable, ToolTable
from toolcell.policy.errors import Key, Mistake, dotted, quoted, suggest
from toolcell.policy.globs import matches_any, overlap

Approval = bool | Literal["user"]

SOURCES = ("session", "tenant", "subject", "idempotency_key")
_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_QUOTA = re.compile(r"\s*([0-9]{1,9})\s*/\s*(\S.*?)\s*")
_STRICTNESS: tuple[Approval, ...] = (False, "user", True)


class Quota(Struct, frozen=True, kw_only=True):
    """At most `count` calls in `seconds`, for each tenant. `name` is unique within a policy."""

    name: str
    count: int
    seconds: float
    text: str


class Rule(Struct, frozen=True, kw_only=True):
    """All that a policy says of one allowed tool."""

    server: str
    tool: str
    access: Access
    approval: Approval = False
    results: Results = "auto"
    bind_arguments: dict[str, str] = {}
    unbound: bool = False
    constraints: tuple[Constraint, ...] = ()
    max_calls: dict[str, int] = {}
    quotas: tuple[Quota, ...] = ()

    @property
    def counters(self) -> tuple[str, ...]:
        """The labels that a call counts under, for `max_calls`."""
        return tuple(self.max_calls)


class _Clause(Struct, frozen=True):
    glob: str
    label: str
    table: ToolTable
    constraints: tuple[Constraint, ...]
    quota: Quota | None


def check_sources(bindings: Mapping[str, str], key: Key) -> None:
    for name, source in bindings.items():
        if source not in SOURCES and not re.fullmatch(r"claims\.\S+", source):
            hint = suggest(source, [*SOURCES, "claims.NAME"])
            raise Mistake((*key, name), f"expected {', '.join(SOURCES)} or claims.NAME{hint}")


def _parse_quota(text: str, name: str, key: Key) -> Quota:
    if match := _QUOTA.fullmatch(text[:80]):
        period = match[2].lower()
        try:
            seconds = _PERIODS.get(period) or parse_duration(period)
        except ValueError:
            seconds = 0
        if 1 <= seconds <= 366 * 86400:
            return Quota(name=name, count=int(match[1]), seconds=seconds, text=text.strip())
    raise Mistake(
        key,
        'expected calls/period, such as "100/day"; a period is second, minute, hour, day, week, '
        'or a duration from "1s" to "366d"',
    )


class ToolRules:
    """The tools that one server's table allows. Raises Mistake if its rules do not add up."""

    def __init__(self, server: str, table: ServerTable) -> None:
        self._server = server
        self._table = table
        self.globs = table.read + table.write
        key: Key = ("servers", server)
        check_sources(table.bind_arguments, (*key, "bind_arguments"))
        for index, glob in enumerate(table.unbound):
            self._require_allowed(glob, (*key, "unbound", index))
        self._clauses = [
            self._clause(glob, each, (*key, "tools", glob)) for glob, each in table.tools.items()
        ]
        self._require_one_source(key)

    def could_allow(self, glob: str) -> bool:
        """Whether some name that matches `glob` is allowed."""
        return any(overlap(glob, allowed) for allowed in self.globs)

    def rule(self, tool: str) -> Rule | None:
        access: Access = "write" if matches_any(tool, self._table.write) else "read"
        if access == "read" and not matches_any(tool, self._table.read):
            return None
        clauses = [each for each in self._clauses if fnmatchcase(tool, each.glob)]
        tables = [each.table for each in clauses]
        approvals = [each.approval for each in tables if each.approval is not None]
        results = {each.results for each in tables if each.results} or {self._table.results}
        bindings = dict(self._table.bind_arguments)
        for table in tables:
            bindings |= table.bind_arguments
        return Rule(
            server=self._server,
            tool=tool,
            access=access,
            approval=max(approvals or [access == "write"], key=_STRICTNESS.index),
            results="text" if "text" in results else "auto",
            bind_arguments=bindings,
            unbound=matches_any(tool, self._table.unbound),
            constraints=tuple(one for each in clauses for one in each.constraints),
            max_calls={
                each.label: each.table.max_calls
                for each in clauses
                if each.table.max_calls is not None
            },
            quotas=tuple(each.quota for each in clauses if each.quota),
        )

    def _require_allowed(self, glob: str, key: Key) -> None:
        if not self.could_allow(glob):
            problem = f"{quoted(glob)} names no tool that read or write allows"
            raise Mistake(key, problem + suggest(glob, self.globs))

    def _clause(self, glob: str, table: ToolTable, key: Key) -> _Clause:
        self._require_allowed(glob, key)
        check_sources(table.bind_arguments, (*key, "bind_arguments"))
        constraints = tuple(
            Constraint(name, schema, (*key, "arguments", name))
            for name, schema in table.arguments.items()
        )
        quota = None
        if table.quota is not None:
            quota = _parse_quota(table.quota, f"{self._server}.{glob}", (*key, "quota"))
        return _Clause(
            glob, f"servers.{self._server}.tools.{_spelled(glob)}", table, constraints, quota
        )

    def _require_one_source(self, key: Key) -> None:
        """Neither of two sources for one argument is the stricter, so there is no winner."""
        places = [("*", key, self._table.bind_arguments)] + [
            (glob, (*key, "tools", glob), table.bind_arguments)
            for glob, table in self._table.tools.items()
            if table.bind_arguments
        ]
        for (glob, place, bindings), (other, later, more) in combinations(places, 2):
            for name in bindings.keys() & more.keys():
                if bindings[name] != more[name] and overlap(glob, other):
                    problem = f"is already bound to {bindings[name]} by {dotted(place)}"
                    raise Mistake((*later, "bind_arguments", name), problem)


def _spelled(glob: str) -> str:
    # Two long globs must not share a counter, and `dotted` shortens.
    return dotted((glob,)) if len(glob) <= 80 else f'"{glob}"'
