"""What a grant may do, and which records it may see. Functions raise Refused."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from toolcell.contract import Decision, Grant, Mode, Refused, Scope
from toolcell.policy import Policy
from toolcell.record import Filter, Record

_REACH = {"read": 0, "dry_run": 1, "write": 2}


def require(grant: Grant, scope: Scope) -> None:
    if scope not in grant.scopes:
        raise Refused(403, f"the grant lacks the scope {scope!r}")


def narrower_mode(asked: Mode | None, grant: Grant) -> Mode:
    if asked is None:
        return grant.mode
    if asked not in _REACH:
        raise Refused(400, "must be write, read or dry_run", field="mode")
    return asked if _REACH[asked] <= _REACH[grant.mode] else grant.mode


def choose_policy(policies: Mapping[str, Policy], name: str | None, grant: Grant) -> Policy:
    if grant.policy is not None:
        if name not in (None, grant.policy) or grant.policy not in policies:
            raise Refused(403, f"the grant is for the policy {grant.policy!r}")
        return policies[grant.policy]
    if name is None and len(policies) == 1:
        return next(iter(policies.values()))
    if name is None or name not in policies:
        problem = "is required" if name is None else "is not loaded"
        raise Refused(400, f"{problem}; there are {', '.join(sorted(policies))}", field="policy")
    return policies[name]


def in_reach(record: Record, grant: Grant) -> bool:
    same_policy = grant.policy in (None, record.request.policy)
    return same_policy and record.grant.tenant == grant.tenant


def owns(record: Record, grant: Grant) -> bool:
    same_subject = record.grant.subject == grant.subject
    return "execute" in grant.scopes and same_subject and in_reach(record, grant)


def may_see(record: Record, grant: Grant) -> bool:
    if not in_reach(record, grant):
        return False
    if "audit" in grant.scopes or owns(record, grant):
        return True
    waits = record.result.status == "paused" or record.request.mode == "dry_run"
    decided = any(one.decided_at and one.decided_by == grant.subject for one in record.approvals)
    return "approve" in grant.scopes and (waits or decided)


def narrow_filter(wanted: Filter, grant: Grant) -> tuple[Filter, bool]:
    """The filter to list by, and whether the list is to hold only the grant's own runs."""
    waiting = wanted.status == "paused" or wanted.mode == "dry_run"
    if "audit" in grant.scopes or ("approve" in grant.scopes and waiting):
        return wanted, False
    if "execute" in grant.scopes:
        return wanted, True
    if "approve" not in grant.scopes or wanted.status is not None:
        require(grant, "audit")
    return replace(wanted, status="paused"), False


def check_waiting(record: Record, call_ids: Sequence[str], reason: str, field: str) -> None:
    """Each call must wait, and for this kind of answer: a client's result is never an approval."""
    if not call_ids or len(set(call_ids)) != len(call_ids):
        raise Refused(400, "must name at least one call, and none twice", field=field)
    if (status := record.result.status) != "paused":
        ended = record.result.error.kind if record.result.error else status
        raise Refused(409, f"the run is not paused ({ended})")
    waiting = {call.call_id for call in record.result.pending if call.reason == reason}
    for id in call_ids:
        if id not in waiting:
            raise Refused(409, f"call {id[:40]!r} is not waiting for this")


def check_decisions(record: Record, decisions: Sequence[Decision]) -> None:
    try:  # One that was made in Python has had no checks, and "false" is true.
        msgspec.convert(msgspec.to_builtins(list(decisions)), list[Decision])
    except (TypeError, ValueError) as error:
        raise Refused(400, str(error), field="decisions") from None
    check_waiting(record, [one.call_id for one in decisions], "approval", "decisions")
