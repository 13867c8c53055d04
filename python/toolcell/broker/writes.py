"""What must happen before a write is sent: it waits for its approval, and its intent is logged."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from toolcell.contract import Call, Pending
from toolcell.policy import Bound, Denied, Quota
from toolcell.record import Approval, Write
from toolcell.runs.journal import JournalEntry
from toolcell.runs.run import Run, RunEnded, lease_lost
from toolcell.store import LeaseLost, NotApproved, QuotaExceeded

_MAX_CLIENT_WAIT = 3600.0


async def is_approved(
    run: Run, entry: JournalEntry, call: Call, approvals: dict[str, Approval]
) -> bool:
    """By an approver, or by the dry run that this run applies. Raises Denied."""
    if approval := approvals.get(call.call_id):
        if approval.digest != entry.digest:
            raise Denied("its server or arguments have changed since it was put to an approver")
        return approval.state != "waiting"
    plan = run.journal.plan
    if not plan or entry.digest not in plan:
        return False
    plan.remove(entry.digest)
    now = datetime.now(UTC)
    given = Approval(
        call_id=call.call_id,
        digest=entry.digest,
        state="approved",
        expires_at=now + timedelta(seconds=run.policy.approval_ttl),
        decided_by=run.journal.applier,
        decided_at=now,
        reason=f"planned by {run.record.applies}",
    )
    await run.store.allow(await run.require_lease(), given)
    approvals[call.call_id] = given
    return True


def suspend(
    run: Run,
    entry: JournalEntry,
    call: Call,
    bound: Bound,
    reason: Literal["approval", "client"],
    *,
    confirm: bool = False,
) -> None:
    wait = run.policy.approval_ttl
    wait = min(wait, _MAX_CLIENT_WAIT) if reason == "client" else wait
    expires_at = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=wait + 1)
    entry.state, call.status = "pending", "pending"
    entry.pending = Pending(
        call_id=call.call_id,
        reason=reason,
        server=call.server,
        tool=call.tool,
        arguments=bound.arguments,
        expires_at=entry.pending.expires_at if entry.pending else expires_at,
        line=call.line,
        user_may_confirm=confirm,
    )


async def log_intent(
    run: Run, entry: JournalEntry, call: Call, quotas: tuple[Quota, ...], *, needs_approval: bool
) -> None:
    """Use up the approval and the quotas, and log a write, in one transaction."""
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
    approval = (call.call_id, entry.digest) if needs_approval else None
    if not (write or approval or quotas):
        return
    try:
        lease = await run.require_lease()
        await run.store.log_write_intent(lease, write, approval=approval, quotas=quotas)
    except QuotaExceeded as error:
        raise Denied(f"{error.quota.name}.quota: {error}") from None
    except NotApproved:
        raise Denied("its approval has expired, or was for another call") from None
    except LeaseLost as error:
        raise RunEnded(lease_lost(error.reason)) from None
