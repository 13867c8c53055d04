"""The runs of one request: starting them, resuming them, and finding those of an earlier try."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import timedelta

from msgspec import Struct

from toolcell.bridge.errors import ChatError
from toolcell.bridge.history import ToolResults
from toolcell.bridge.memory import Launch
from toolcell.bridge.steps import Accounting
from toolcell.contract import Grant, Pending, Refused, Request, Result, ToolSpec, Usage
from toolcell.record import Filter, Record
from toolcell.service import Toolcell

_POLL = 0.1
_LAUNCH_WINDOW = timedelta(seconds=60)


class Caller(Struct, frozen=True):
    grant: Grant
    policy: str
    session: str | None


def client_calls(result: Result) -> list[Pending]:
    return [pending for pending in result.pending if pending.reason == "client"]


def writes_sent(result: Result) -> list[str]:
    return [
        f"{call.server}.{call.tool}"
        for call in result.calls
        if call.access == "write" and call.status in ("ok", "error", "unknown")
    ]


def awaits_approval(result: Result) -> bool:
    return any(call.reason == "approval" for call in result.pending)


class Runs:
    """Adds what each run used to `bill`. Methods raise Refused and ChatError."""

    def __init__(self, cell: Toolcell, caller: Caller, bill: Accounting) -> None:
        self._cell = cell
        self._caller = caller
        self._bill = bill
        self.in_flight = False
        """Stays set when a run is abandoned, since its writes are then not known."""

    async def start(self, code: str, tools: Sequence[ToolSpec], seed: int | None) -> Result:
        caller = self._caller
        request = Request(code=code, policy=caller.policy, session=caller.session, seed=seed)
        self.in_flight = True
        try:
            result = await self._cell.execute(request, grant=caller.grant, client_tools=tools)
        except Refused:
            self.in_flight = False
            raise
        self._charge(result, Usage(engine=result.usage.engine))
        return result

    async def find(self, id: str) -> Record | None:
        """The caller's own run in this policy and session."""
        try:
            record = await self._cell.get(id, grant=self._caller.grant)
        except Refused as refused:
            if refused.status in (403, 404):
                return None
            raise
        # A grant with the audit scope can read other subjects' runs too.
        theirs = record.grant.subject, record.request.policy, record.request.session
        ours = self._caller.grant.subject, self._caller.policy, self._caller.session
        return record if theirs == ours else None

    async def at_rest(self, id: str) -> Record:
        """The run, once an approver or an earlier try no longer has it running."""
        while (record := await self.find(id)) and record.result.status == "running":  # noqa: ASYNC110
            await asyncio.sleep(_POLL)
        if record is None:
            problem = f"messages: the tool messages are for {id}, no run of this caller and session"
            raise ChatError(400, problem, param="messages", code="unknown_run")
        return record

    async def answer(self, record: Record, given: ToolResults) -> tuple[Result, bool]:
        """The run after these results, and whether it still wanted any of them."""
        while True:
            wanted = {call.call_id for call in client_calls(record.result)}
            results = {id: text for id, text in given.results.items() if id in wanted}
            if not results:
                self._charge(record.result, record.result.usage)
                return record.result, False
            self.in_flight = True
            try:
                result = await self._cell.answer(record.id, results, grant=self._caller.grant)
            except Refused as refused:
                self.in_flight = False
                if refused.status != 409:
                    raise
                await asyncio.sleep(_POLL)
                record = await self.at_rest(record.id)
            else:
                self._charge(result, record.result.usage)
                return result, True

    async def with_effects(self, launches: Sequence[Launch]) -> list[Record]:
        """The runs that wrote, that an approver may yet let write, or that the caller served."""
        found: dict[str, Record] = {}
        for launch in launches:
            if record := await self._launched(launch):
                record = await self.at_rest(record.id)
                if launch.run or writes_sent(record.result) or awaits_approval(record.result):
                    found[record.id] = record
        return list(found.values())

    async def _launched(self, launch: Launch) -> Record | None:
        if launch.run:
            return await self.find(launch.run)
        async with aclosing(self._started_near(launch)) as ids:
            async for id in ids:
                record = await self.find(id)
                if record and record.request.seed == launch.seed:
                    return record
        return None

    async def _started_near(self, launch: Launch) -> AsyncGenerator[str]:
        cursor = None
        while True:
            nearby = Filter(
                policy=self._caller.policy,
                subject=self._caller.grant.subject,
                session=self._caller.session,
                since=launch.at - timedelta(seconds=1),
                until=launch.at + _LAUNCH_WINDOW,
                cursor=cursor,
            )
            page = await self._cell.list(nearby, grant=self._caller.grant)
            for run in page.executions:
                unsettled = run.status in ("running", "paused") or run.error_kind == "interrupted"
                if run.writes or unsettled:
                    yield run.id
            if (cursor := page.next_cursor) is None:
                return

    def _charge(self, result: Result, before: Usage) -> None:
        self.in_flight = False
        bill, usage = self._bill, result.usage
        bill.runs += [] if result.id in bill.runs else [result.id]
        bill.sandbox_ms += max(0, usage.sandbox_ms - before.sandbox_ms)
        bill.tool_ms += max(0, usage.tool_ms - before.tool_ms)
        bill.tool_calls += max(0, usage.tool_calls - before.tool_calls)
