"""Stores what became of an attempt."""

import asyncio
from datetime import UTC, datetime

from msgspec.structs import replace

from toolcell.broker import Errand, Journal
from toolcell.broker.errand import lease_lost
from toolcell.contract import Error, Result
from toolcell.policy import Policy
from toolcell.record import Approval, Record, warn_of_writes
from toolcell.service.redaction import for_record
from toolcell.store import Conflict, LeaseLost, StoreError

_SMALL_STATE = 200_000


def recorded(record: Record, result: Result, journal: Journal, policy: Policy) -> Record:
    """`record` with this result, fit to be stored."""
    request, result = for_record(journal.request, result, policy, journal.hidden)
    ended_at = datetime.now(UTC) if result.status in ("ok", "error") else None
    return replace(
        record,
        request=request,
        result=result,
        ended_at=ended_at,
        sources=sorted(journal.sources),
        writes=[],
        approvals=[],
    )


async def _pack(journal: Journal) -> bytes:
    if journal.usage.bytes_read < _SMALL_STATE:
        return journal.pack()
    return await asyncio.to_thread(journal.pack)


async def _pause(record: Record, result: Result, journal: Journal, errand: Errand) -> Error | None:
    approvals = [
        Approval(call_id=call.call_id, digest=entry.digest, expires_at=call.expires_at)
        for entry in journal.entries
        if (call := entry.pending) and call.reason == "approval"
    ]
    try:
        await errand.tenure.store.pause(
            await errand.tenure.require(),
            recorded(record, result, journal, errand.policy),
            await _pack(journal),
            approvals,
            min(call.expires_at for call in result.pending),
        )
    except Conflict:
        return lease_lost("cancelled")
    except LeaseLost as error:
        return lease_lost(error.reason)
    except StoreError:
        return Error("internal", "The store is unavailable, so the run cannot wait.")
    return None


async def _final_state(record: Record, journal: Journal) -> bytes | None:
    if record.replayable:
        return await _pack(journal)
    if planned := [entry for entry in journal.entries if entry.planned is not None]:
        return replace(journal, entries=planned, unread=[]).pack()
    return None


async def keep(record: Record, result: Result, journal: Journal, errand: Errand) -> None:
    """A pause that cannot be stored turns `result` into an error."""
    if result.status == "paused" and (error := await _pause(record, result, journal, errand)):
        result.status, result.error, result.pending = "error", error, []
        for entry in journal.entries:
            if entry.call and entry.pending:
                entry.state, entry.pending, entry.call.status = "cancelled", None, "cancelled"
        journal.ending = error
        warn_of_writes(result)
    if result.status != "paused":
        store, lease = errand.tenure.store, await errand.tenure.settled()
        final = recorded(record, result, journal, errand.policy)
        final.replayable = errand.policy.record == "full"
        state = await _final_state(final, journal)
        if lease is None:
            store.add(final, state)
        else:
            try:
                await store.finish(lease, final, state)
            except LeaseLost:
                result.status, result.error = "error", lease_lost("lost")
                warn_of_writes(result)
