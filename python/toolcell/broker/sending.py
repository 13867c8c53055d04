"""Sends a call that has been allowed. A write is logged before it goes and settled after."""

import asyncio
import time
from datetime import UTC, datetime

from opentelemetry.trace import SpanKind

from toolcell import tracing
from toolcell.broker.errand import Ended, Errand, lease_lost
from toolcell.broker.journal import Entry, Journal
from toolcell.broker.ledger import over_limit
from toolcell.catalog import Tool
from toolcell.contract import Call, Error
from toolcell.policy import Bound, Denied
from toolcell.record import Write
from toolcell.store import LeaseLost, NotApproved, QuotaExceeded
from toolcell.upstream import NotSent, Reply, TooLarge, UpstreamError

KEY_META = "toolcell/idempotency-key"


def unanswered(call: Call, why: str) -> Error:
    """Ends a run: nothing that a script does next can be right for both outcomes."""
    message = f"{call.server}.{call.tool} was sent, and no answer came: {why}"
    hint = "The write may have happened. Read its target before you try it again."
    return Error("tool", message, call.line, hint=hint)


class Sender:
    """Bounds how many of a run's calls are in flight."""

    def __init__(self, errand: Errand, journal: Journal) -> None:
        self._errand = errand
        self._usage = journal.usage
        self._slots = asyncio.Semaphore(errand.policy.max_parallel)
        self._in_flight = 0
        self._busy_since = 0.0

    async def intend(self, entry: Entry, call: Call, tool: Tool, *, approved: bool) -> None:
        """Use up the approval and the quotas, and log a write, in one transaction.

        Raises Denied, Ended or StoreError.
        """
        if not (call.access == "write" or approved or tool.rule.quotas):
            return
        write = None
        if call.access == "write":
            write = Write(
                call_id=call.call_id,
                server=call.server,
                tool=call.tool,
                arguments=call.arguments or {},
                key=entry.write_key,
                line=call.line,
                sent_at=datetime.now(UTC),
            )
        tenure = self._errand.tenure
        approval = (call.call_id, entry.digest) if approved else None
        try:
            lease = await tenure.require()
            await tenure.store.intend(lease, write, approval=approval, quotas=tool.rule.quotas)
        except QuotaExceeded as error:
            raise Denied(f"{error.quota.name}.quota: {error}") from None
        except NotApproved:
            raise Denied("its approval has expired, or was for another call") from None
        except LeaseLost as error:
            raise Ended(lease_lost(error.reason)) from None

    async def send(
        self, entry: Entry, call: Call, tool: Tool, bound: Bound, *, approved: bool
    ) -> Reply:
        """Raises Denied, Ended, StoreError, or UpstreamError for what the script may catch."""
        errand = self._errand
        async with self._slots:
            if call.access == "write" or approved or tool.rule.quotas:
                # First, so that a server which is down costs no approval and no quota.
                await errand.upstreams.connect(tool.server, tenant=errand.grant.tenant)
                await self.intend(entry, call, tool, approved=approved)
            try:
                if call.access == "write":
                    return await self._write(entry, call, tool, bound)
                return await self._call(call, tool, bound, {})
            except TooLarge:
                call.status = "unknown" if call.access == "write" else "error"
                raise Ended(over_limit("tool_result", errand.limits, call.line)) from None

    async def _write(self, entry: Entry, call: Call, tool: Tool, bound: Bound) -> Reply:
        errand = self._errand
        entry.sent, call.status = True, "unknown"
        self._usage.writes += 1
        try:
            reply = await self._call(call, tool, bound, {KEY_META: entry.write_key})
        except NotSent:
            self._usage.writes -= 1
            call.status = "cancelled"
            await errand.tenure.store.settle(errand.run_id, call.call_id, "cancelled")
            raise
        except TooLarge:
            raise
        except UpstreamError as error:
            raise Ended(unanswered(call, str(error))) from None
        call.status = "ok" if reply.error is None else "error"
        await errand.tenure.store.settle(errand.run_id, call.call_id, call.status)
        return reply

    async def _call(self, call: Call, tool: Tool, bound: Bound, meta: dict[str, str]) -> Reply:
        errand, began, failure = self._errand, time.perf_counter(), "unanswered"
        if not self._in_flight:
            self._busy_since = began
        self._in_flight += 1
        with tracing.span(f"tools/call {tool.server}.{tool.name}", SpanKind.CLIENT) as span:
            trace = tracing.trace_headers()
            over_http = errand.policy.servers[tool.server].transport != "stdio"
            try:
                reply = await errand.upstreams.call(
                    tool.server,
                    tool.name,
                    bound.arguments,
                    write=call.access == "write",
                    headers=trace | bound.headers if over_http else bound.headers,
                    meta=trace | meta,
                    tenant=errand.grant.tenant,
                    results=tool.rule.results,
                    max_bytes=errand.limits.tool_result,
                )
                failure = "" if reply.error is None else "tool_error"
                return reply
            finally:
                ended = time.perf_counter()
                call.duration_ms = round((ended - began) * 1000, 3)
                self._in_flight -= 1
                if not self._in_flight:  # Calls that overlap are counted once.
                    self._usage.tool_ms += (ended - self._busy_since) * 1000
                about = {"toolcell.call": call.call_id, "toolcell.access": call.access}
                tracing.describe(span, about, failure)
