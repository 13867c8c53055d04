"""What can follow a run: resuming it, applying it, or replaying it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from msgspec.structs import astuple, replace

from toolcell.broker import Journal
from toolcell.contract import Decision, Error, Grant, Notice, Refused, Result, Usage
from toolcell.limits import Limits
from toolcell.record import Record, new_run_id
from toolcell.service.records import Records, refusing, unpack
from toolcell.service.redaction import for_record
from toolcell.service.runner import Launch, Runner, running
from toolcell.service.toolbox import Toolbox
from toolcell.store import Lease, Store


def _lowest(one: Limits, other: Limits) -> Limits:
    values = map(min, astuple(one), astuple(other))
    return Limits(**dict(zip(Limits.__struct_fields__, values, strict=True)))


class Sequels:
    """The caller has checked the grant. Methods raise Refused."""

    def __init__(
        self, store: Store, records: Records, runner: Runner, toolboxes: Mapping[str, Toolbox]
    ) -> None:
        self._store, self._records = store, records
        self._runner, self._toolboxes = runner, toolboxes

    def _toolbox(self, record: Record) -> Toolbox:
        if (toolbox := self._toolboxes.get(record.request.policy or "")) is None:
            raise Refused(409, f"the run's policy, {record.request.policy!r}, is not loaded")
        return toolbox

    async def resume(
        self,
        record: Record,
        by: Grant,
        decisions: Sequence[Decision] = (),
        answers: Mapping[str, str] | None = None,
    ) -> Result:
        """The run acts under the grant that started it, and under today's policy."""
        toolbox = self._toolbox(record)
        # Read once before the claim, so that a journal which cannot be read leaves the run paused.
        if (journal := await self._records.journal(record.id)) is None:
            raise Refused(409, "the run is not paused")

        async def claim(launch: Launch) -> None:
            with refusing():
                lease, current, state = await self._store.resume(
                    record.id, decisions, by=by.subject
                )
            launch.lease, launch.journal = lease, unpack(state)
            launch.record = replace(
                current,
                sandbox=launch.record.sandbox,
                policy_digest=toolbox.policy.digest,
                limits=_lowest(current.limits, toolbox.policy.limits),
            )

        launch = Launch(
            record=record, journal=journal, toolbox=toolbox, first=False, answers=answers or {}
        )
        return await self._runner.run(launch, claim, on_hang_up=None)

    async def apply(self, plan: Record, by: Grant) -> Result:
        """A new run, on fresh reads, in which each planned write is approved once."""
        if plan.request.mode != "dry_run" or plan.ended_at is None:
            raise Refused(409, "the run is not a finished dry run")
        if plan.applied_by is not None:
            raise Refused(409, f"the dry run was already applied, by {plan.applied_by}")
        toolbox, now = self._toolbox(plan), datetime.now(UTC)
        if now - plan.ended_at > timedelta(seconds=toolbox.policy.approval_ttl):
            raise Refused(409, "the dry run is older than the policy's approval_ttl; run it again")
        planned = await self._records.journal(plan.id)
        digests = [e.digest for e in planned.entries if e.planned is not None] if planned else []
        if planned is None or not digests:
            raise Refused(409, "the dry run has no planned writes to apply")

        request = replace(planned.request, mode="write")
        journal = Journal(
            request=request,
            code=planned.code,
            usage=Usage(engine=planned.usage.engine),
            client_tools=planned.client_tools,
            hidden=planned.hidden,
            sources=planned.sources,
            plan=digests,
            applier=by.subject,
        )
        record = Record(
            id=new_run_id(),
            created_at=now,
            request=request,
            grant=plan.grant,
            policy_digest=toolbox.policy.digest,
            limits=_lowest(plan.limits, toolbox.policy.limits),
            result=plan.result,
            applies=plan.id,
        )

        async def claim(launch: Launch) -> None:
            with refusing():
                lease = await self._store.begin(running(launch))
            assert isinstance(lease, Lease)
            launch.lease = lease

        launch = Launch(record=record, journal=journal, toolbox=toolbox)
        return await self._runner.run(launch, claim, on_hang_up=None)

    async def replay(self, record: Record) -> Result:
        """Calls no tool and stores nothing."""
        journal = await self._records.journal(record.id) if record.replayable else None
        if journal is None:
            raise Refused(409, 'the run has not ended, or its policy lacked record = "full"')
        toolbox, recorded_on = self._toolbox(record), record.sandbox
        journal.usage.wall_ms = journal.usage.sandbox_ms = 0
        launch = Launch(record=record, journal=journal, toolbox=toolbox, first=False, offline=True)
        gone = Error("cancelled", "The caller hung up.")
        result = await self._runner.run(launch, on_hang_up=gone)

        _, result = for_record(journal.request, result, toolbox.policy, journal.hidden)
        before = record.result
        if (result.status, result.stdout, result.result) != (
            before.status,
            before.stdout,
            before.result,
        ):
            result.warnings.append(Notice("replay_differs", "The output is not the recorded one."))
        if record.sandbox != recorded_on:
            message = "The run was recorded on another build, so fuel and set order may differ."
            result.warnings.append(Notice("other_build", message))
        return result
