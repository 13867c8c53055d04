"""Reads records on behalf of a grant."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta

from toolcell.broker import Journal
from toolcell.contract import Grant, Refused
from toolcell.policy import Policy
from toolcell.record import Filter, Listing, Record
from toolcell.service import access
from toolcell.service.redaction import for_reader
from toolcell.store import ANY, Conflict, Store, StoreError


@contextlib.contextmanager
def refusing(conflict: int = 409) -> Iterator[None]:
    """Turn the store's errors into refusals."""
    try:
        yield
    except Conflict as error:
        raise Refused(conflict, str(error)) from None
    except StoreError:
        raise Refused(503, "the store is unavailable", retry_after=5) from None


def unpack(state: bytes) -> Journal:
    try:
        return Journal.unpack(state)
    except ValueError as error:
        raise Refused(409, f"the run's journal cannot be read: {error}") from None


def why_not_apply(plan: Record, policy: Policy) -> str | None:
    if plan.request.mode != "dry_run" or plan.ended_at is None:
        return "the run is not a finished dry run"
    if plan.applied_by is not None:
        return f"the dry run was already applied, by {plan.applied_by}"
    if datetime.now(UTC) - plan.ended_at > timedelta(seconds=policy.approval_ttl):
        return "the dry run is older than the policy's approval_ttl; run it again"
    return None


class Records:
    """Methods raise Refused. A record out of reach looks like one that does not exist."""

    def __init__(self, store: Store, policies: Mapping[str, Policy]) -> None:
        self._store = store
        self._policies = policies

    async def in_reach(self, id: str, grant: Grant) -> Record:
        """Unfiltered, so not to be shown."""
        with refusing():
            record = await self._store.get(id, tenant=grant.tenant)
        if record is None or not access.in_reach(record, grant):
            raise Refused(404, "there is no such run")
        return record

    async def own(self, id: str, grant: Grant) -> Record | None:
        """For `get_run`. Raises StoreError."""
        record = await self._store.get(id, tenant=grant.tenant)
        return record if record and access.owns(record, grant) else None

    async def journal(self, id: str) -> Journal | None:
        with refusing():
            state = await self._store.state(id)
        return unpack(state) if state else None

    async def get(self, id: str, grant: Grant) -> Record:
        record = await self.in_reach(id, grant)
        if not access.may_see(record, grant):
            raise Refused(404, "there is no such run")
        policy = self._policies.get(record.request.policy or "")
        record.result = for_reader(record.result, grant, own=access.owns(record, grant))
        to_apply = policy is not None and why_not_apply(record, policy) is None
        if to_apply and "approve" in grant.scopes and (journal := await self.journal(id)):
            exact = {e.call.call_id: e.planned for e in journal.entries if e.call and e.planned}
            for call in record.result.calls:
                call.arguments = exact.get(call.call_id, call.arguments)
        return record

    async def list(self, wanted: Filter, grant: Grant) -> Listing:
        wanted, own = access.narrow_filter(wanted, grant)
        with refusing():
            return await self._store.list(
                wanted,
                tenant=grant.tenant,
                policy=grant.policy,
                subject=grant.subject if own else ANY,
            )
