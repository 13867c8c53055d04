"""The service's one entry point, which is also the Python API."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from toolcell.broker import Journal
from toolcell.catalog import Catalog
from toolcell.contract import (
    OWNER,
    Decision,
    Error,
    Grant,
    Refused,
    Request,
    Result,
    ToolSpec,
    Usage,
)
from toolcell.logs import default_to_quiet
from toolcell.policy import Policy, load_policies
from toolcell.record import Filter, Listing, Record, digest, new_run_id
from toolcell.service import access, intake
from toolcell.service.admission import Admission
from toolcell.service.records import Records, refusing
from toolcell.service.redaction import for_response
from toolcell.service.runner import Claim, Launch, Runner, running
from toolcell.service.sandboxes import Sandboxes
from toolcell.service.sequels import Sequels
from toolcell.service.settings import Settings
from toolcell.service.toolbox import Toolbox
from toolcell.store import Lease, Store

_HUNG_UP = Error("cancelled", "The caller hung up.")
# Unlike a cancelled run, an interrupted one frees its key if it wrote nothing, so a retry runs.
_HUNG_UP_WITH_KEY = Error("interrupted", "The caller hung up.")
_CANCEL_LOOKS, _CANCEL_LOOK_EVERY = 100, 0.05


class Toolcell:
    """Runs scripts under one or more policies. Use it with `async with`.

    Creating and starting it may raise PolicyError or StoreError. The methods that take a grant
    check it, and raise Refused for a request that cannot start. Cancelling one that is running a
    new script stops the script.
    """

    def __init__(
        self,
        policy: str | os.PathLike[str] | Policy | Mapping[str, Policy],
        settings: Settings = Settings(),  # noqa: B008
    ) -> None:
        if isinstance(policy, Policy):
            policy = {policy.name: policy}
        named = policy if isinstance(policy, Mapping) else load_policies(Path(policy))
        self.policies = {
            name: one if one.name == name else replace(one, name=name)
            for name, one in named.items()
        }
        self.settings = settings
        self.store = Store(settings.store, retention=settings.retention, lease=settings.lease)
        self.store.shared |= settings.shared_store
        self._subscribers: set[Callable[[str], None]] = set()
        self._toolboxes = {
            one.name: Toolbox(one, settings.relist, self._announce)
            for one in self.policies.values()
        }
        self._sandboxes = Sandboxes()
        self._admission = Admission(settings, self._sandboxes.pids)
        self._records = Records(self.store, self.policies)
        self._runner = Runner(self.store, self._records, self._sandboxes, self._admission)
        self._sequels = Sequels(self.store, self._records, self._runner, self._toolboxes)
        self._started = False

    async def start(self) -> None:
        """Open the store, connect to the servers and start the engines."""
        default_to_quiet()
        engines = {policy.engine for policy in self.policies.values()}
        steps = await asyncio.gather(
            self.store.open(),
            *(toolbox.upstreams.start() for toolbox in self._toolboxes.values()),
            *(self._sandboxes.get(name) for name in engines if self.settings.engines_ready),
            return_exceptions=True,
        )
        if errors := [step for step in steps if isinstance(step, BaseException)]:
            await self.close()
            raise errors[0]
        self._started = True

    async def drain(self, timeout: float) -> None:
        """Refuse new runs, give those in progress that long, and then stop them."""
        await self._admission.drain(timeout)

    async def close(self) -> None:
        await self.drain(0)
        self._started = False
        await asyncio.gather(*(toolbox.upstreams.close() for toolbox in self._toolboxes.values()))
        await self._sandboxes.close()
        await self.store.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def readiness(self) -> dict[str, str]:
        """Why the service should get no traffic. Empty when it is ready."""
        problems = {
            "service": "is not started" if not self._started else None,
            "shutdown": "is draining" if self._admission.draining else None,
            "memory": "is short" if self._admission.short_of_memory else None,
            "store": self.store.problem,
        }
        return {part: problem for part, problem in problems.items() if problem}

    def servers_down(self) -> dict[str, str]:
        """Why each unreachable server is so, by `policy.server`."""
        return {
            f"{name}.{server}": why
            for name, toolbox in self._toolboxes.items()
            for server, why in toolbox.upstreams.down.items()
        }

    @property
    def running(self) -> int:
        """How many runs are in progress."""
        return self._admission.running

    def memory_in_use(self) -> int:
        """The bytes that count against `Settings.max_memory`."""
        return self._admission.memory_in_use()

    def policy_for(self, name: str | None, grant: Grant = OWNER) -> Policy:
        return access.choose_policy(self.policies, name, grant)

    async def catalog(
        self,
        policy: str | None = None,
        *,
        grant: Grant = OWNER,
        client_tools: Sequence[ToolSpec] = (),
    ) -> Catalog:
        """The tools that this grant may use."""
        toolbox = self._toolboxes[self.policy_for(policy, grant).name]
        return toolbox.catalog(read_only=grant.mode == "read", client_tools=client_tools)

    def subscribe(self, callback: Callable[[str], None]) -> Callable[[], None]:
        """Be told a policy's name when its tools change. Call the result to stop."""
        self._subscribers.add(callback)
        return lambda: self._subscribers.discard(callback)

    def observe(self, callback: Callable[[Policy, Result], None]) -> Callable[[], None]:
        """Be told of each run that ends or pauses. Call the result to stop."""
        self._runner.observers.add(callback)
        return lambda: self._runner.observers.discard(callback)

    def _announce(self, policy: str) -> None:
        for callback in [*self._subscribers]:
            callback(policy)

    async def execute(
        self,
        request: Request | str,
        *,
        grant: Grant = OWNER,
        idempotency_key: str | None = None,
        client_tools: Sequence[ToolSpec] = (),
    ) -> Result:
        """Run a script. Whatever it does, there is a result."""
        access.require(grant, "execute")
        if not self._started and not self._admission.draining:
            raise Refused(503, "the service is not started", retry_after=1)
        asked = Request(code=request) if isinstance(request, str) else request
        policy = self.policy_for(asked.policy, grant)
        toolbox, mode = self._toolboxes[policy.name], access.narrower_mode(asked.mode, grant)
        code = intake.code_of(asked, toolbox.catalog(read_only=mode == "read"))
        request = intake.complete(asked, policy, mode)
        id, usage = new_run_id(), Usage(engine=request.engine or policy.engine)
        launch = Launch(
            record=Record(
                id=id,
                created_at=datetime.now(UTC),
                request=request,
                grant=grant,
                policy_digest=policy.digest,
                limits=intake.limits_of(asked, policy),
                result=Result(id=id, status="running", usage=usage),
            ),
            journal=Journal(
                request=request, code=code, usage=usage, client_tools=tuple(client_tools)
            ),
            toolbox=toolbox,
        )
        if idempotency_key is None:
            result = await self._runner.run(launch, on_hang_up=_HUNG_UP)
        else:
            body = digest(asked, policy.name, mode, grant.subject)
            claim = self._claim_key(idempotency_key, body)
            result = await self._runner.run(launch, claim, on_hang_up=_HUNG_UP_WITH_KEY)
        return for_response(result, grant, own=True)

    def _claim_key(self, key: str, body: str) -> Claim:
        async def claim(launch: Launch) -> Result | None:
            with refusing(conflict=422):
                taken = await self.store.begin(running(launch), key=key, body_digest=body)
            if isinstance(taken, Lease):
                launch.lease = taken
                return None
            if taken.result.status == "running":
                raise Refused(409, f"run {taken.id} has this key and is running", retry_after=1)
            return taken.result

        return claim

    def _shown(self, result: Result, record: Record, grant: Grant) -> Result:
        return for_response(result, grant, own=access.owns(record, grant))

    async def resume(
        self, id: str, decisions: Sequence[Decision], *, grant: Grant = OWNER
    ) -> Result:
        """Approve or refuse waiting calls, and let the run go on."""
        access.require(grant, "approve")
        record = await self._records.in_reach(id, grant)
        access.check_decisions(record, decisions)
        return self._shown(await self._sequels.resume(record, grant, decisions), record, grant)

    async def confirm(self, id: str, decisions: Sequence[Decision], *, grant: Grant) -> Result:
        """As `resume`, for answers that the run's own user gave, under `approval = "user"`."""
        record = await self._own(id, grant)
        access.check_decisions(record, decisions)
        policy = self.policies.get(record.request.policy or "")
        for call in record.result.pending:
            if any(one.call_id == call.call_id for one in decisions):
                rule = policy and policy.rule(call.server, call.tool)
                if not (call.user_may_confirm and rule and rule.approval == "user"):
                    raise Refused(403, f"call {call.call_id} needs an approver")
        return self._shown(await self._sequels.resume(record, grant, decisions), record, grant)

    async def answer(self, id: str, results: Mapping[str, str], *, grant: Grant = OWNER) -> Result:
        """Give a run what the caller's own tools returned, by call id."""
        record = await self._own(id, grant)
        access.check_waiting(record, [*results], "client", "results")
        return self._shown(await self._sequels.resume(record, grant, (), results), record, grant)

    async def _own(self, id: str, grant: Grant) -> Record:
        access.require(grant, "execute")
        record = await self._records.in_reach(id, grant)
        if not access.owns(record, grant):
            raise Refused(404, "there is no such run")
        return record

    async def apply(self, id: str, *, grant: Grant = OWNER) -> Result:
        """Run a dry run again, with each of its planned writes approved once."""
        access.require(grant, "approve")
        record = await self._records.in_reach(id, grant)
        return self._shown(await self._sequels.apply(record, grant), record, grant)

    async def replay(self, id: str, *, grant: Grant = OWNER) -> Result:
        """Run a full record again, calling no tool."""
        access.require(grant, "audit")
        record = await self._records.in_reach(id, grant)
        return self._shown(await self._sequels.replay(record), record, grant)

    async def cancel(self, id: str, *, grant: Grant = OWNER) -> Result:
        """End a running or paused run. The result says `running` while a write is in flight."""
        find = self._records.in_reach if "approve" in grant.scopes else self._own
        visible = access.may_see(await find(id, grant), grant)
        with refusing():
            record = await self.store.cancel(id)
        for _ in range(_CANCEL_LOOKS):
            if record.result.status != "running":
                break
            await asyncio.sleep(_CANCEL_LOOK_EVERY)
            record = await self._records.in_reach(id, grant)
        ended = record.result
        if not visible:
            error = ended.error and Error(ended.error.kind, "The run has ended.")
            ended = Result(id=ended.id, status=ended.status, error=error, usage=ended.usage)
        return self._shown(ended, record, grant)

    async def get(self, id: str, *, grant: Grant = OWNER) -> Record:
        """One run's record."""
        return await self._records.get(id, grant)

    async def list(self, filter: Filter = Filter(), *, grant: Grant = OWNER) -> Listing:  # noqa: B008
        """A page of the records that this grant may see."""
        return await self._records.list(filter, grant)
