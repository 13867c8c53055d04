"""What can follow a run: resuming it, applying it, or replaying it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec.structs import astuple, replace

from toolcell.broker import Journal
from toolcell.contract import Decision, Error, Grant, Notice, Refused, Result, Usage
from toolcell.limits import Limits
from toolcell.record import Record, new_run_id
from toolcell.service.records import Records, refusing, unpack, why_not_apply
from toolcell.service.redaction import for_record
from toolcell.service.runner import Launch, Runner, running
from toolcell.service.toolbox import Toolbox
from toolcell.store import Lease, Store
from toolcell.upstream import UpstreamError


def _lowest(one: Limits, other: Limits) -> Limits:
    values = map(min, astuple(one), astuple(other))
    return Limits(**dict(zip(Limits.__struct_fields__, values, strict=True)))


async def _reach(toolbox: Toolbox, servers: set[str]) -> None:
    """An approval is good once, so it is not taken while its call is sure to fail."""
    for server in sorted(servers & toolbox.policy.servers.keys()):
        try:
            await toolbox.upstreams.probe(server)
        except UpstreamError:
            raise Refused(503, f"the server {server!r} is down", retry_after=5) from None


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
        refused = {one.call_id for one in decisions if not one.approve}
        await _reach(toolbox, {c.server for c in record.result.pending if c.call_id not in refused})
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
        toolbox = self._toolbox(plan)
        if problem := why_not_apply(plan, toolbox.policy):
            raise Refused(409, problem)
        planned = await self._records.journal(plan.id)
        digests = [e.digest for e in planned.entries if e.planned is not None] if planned else []
        if planned is None or not digests:
            raise Refused(409, "the dry run has no planned writes to apply")

        await _reach(
            toolbox, {e.call.server for e in planned.entries if e.call and e.planned is not None}
        )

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
            created_at=datetime.now(UTC),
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
            raise Refused(409, 'only a run that ran to its end under record = "full" replays')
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
