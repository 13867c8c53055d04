"""Who is asking, under which policy, and in which session and mode."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from toolcell.catalog import Catalog
from toolcell.contract import Grant, Mode, Refused, Request, ToolSpec
from toolcell.policy import parse_reference_budget
from toolcell.record import Record
from toolcell.runs.access import narrower_mode
from toolcell.service import Toolcell


class Caller(Struct):
    """`policy` is a name, so a reload applies. `mode` is never wider than the grant's."""

    grant: Grant
    policy: str
    session: str | None
    mode: Mode

    @classmethod
    def of(
        cls,
        cell: Toolcell,
        grant: Grant,
        policy: str | None,
        session: str | None,
        mode: Mode | None = None,
    ) -> Self:
        """Raises Refused."""
        return cls(grant, cell.policy_for(policy, grant).name, session, narrower_mode(mode, grant))

    def request(self, code: str) -> Request:
        return Request(code=code, policy=self.policy, session=self.session, mode=self.mode)

    async def catalog(self, cell: Toolcell, client_tools: Sequence[ToolSpec] = ()) -> Catalog:
        """Raises Refused if the policy is no longer loaded."""
        grant = replace(self.grant, mode=self.mode)
        return await cell.catalog(self.policy, grant=grant, client_tools=client_tools)

    def check_resume(self, record: Record) -> None:
        """A resumed run keeps its mode. Raises Refused if that is wider than this caller's."""
        if narrowest(record.request.mode, self.mode) != record.request.mode:
            problem = (
                f"is {self.mode}, but run {record.id} would go on in {record.request.mode} mode"
            )
            raise Refused(400, f"{problem}; start a new run", field="mode")


def narrowest(one: Mode | None, other: Mode) -> Mode:
    return narrower_mode(one, Grant(mode=other))


def budget_of(values: Sequence[str]) -> int | None:
    """The reference's size in bytes, from the values of the query key `budget`. Raises Refused."""
    if len(values) > 1:
        raise Refused(400, "was sent more than once", field="budget")
    try:
        return parse_reference_budget(values[0]) if values and values[0] else None
    except ValueError as error:
        raise Refused(400, str(error), field="budget") from None
