"""What other requests of the same conversation did, where the caller has no answer for them."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from toolcell.bridge.errors import ChatError
from toolcell.bridge.memory import Launch, Memory
from toolcell.bridge.runs import Runs, awaits_approval, client_calls, writes_sent
from toolcell.bridge.stage import Paused, Stage
from toolcell.bridge.steps import Accounting
from toolcell.record import Record


class Tries:
    """Notes one request's runs under the key `request`, and finds those that others noted."""

    def __init__(
        self,
        memory: Memory,
        runs: Runs,
        stage: Stage,
        bill: Accounting,
        *,
        request: str,
        heard: str,
        retry_window: float,
    ) -> None:
        self._memory = memory
        self._runs = runs
        self._stage = stage
        self._bill = bill
        self._request = request
        self._heard = heard
        self._retry_window = retry_window

    async def note(
        self, *, seed: int | None = None, run: str | None = None, pause: str | None = None
    ) -> None:
        launch = Launch(at=datetime.now(UTC), heard=self._heard, seed=seed, run=run, pause=pause)
        await self._memory.note_launch(self._request, launch, self._retry_window)

    async def refuse_repeat(self) -> None:
        """Raises ChatError if a recent try of this request wrote, or may yet."""
        since = datetime.now(UTC) - timedelta(seconds=self._retry_window)
        launches = [one for one in await self._memory.launches([self._request]) if one.at > since]
        for record in await self._runs.with_effects(launches):
            if writes_sent(record.result) or awaits_approval(record.result):
                self._stage.note_writes(record.result)
                self._stage.kept.waiting += [record.id] if awaits_approval(record.result) else []
                self._bill.runs.append(record.id)
        if self._bill.runs:
            raise ChatError(424, "This is a retry, and the first try has had effects")

    async def recover(
        self, unanswered: list[str], followed: Collection[str], *, identified: bool
    ) -> None:
        """Tell the model what was done for earlier messages that got no answer."""
        records = await self._runs.with_effects(await self._memory.launches(unanswered))
        records = [record for record in records if record.id not in followed]
        if identified:
            for record in records:
                self._stage.recount(record)
        elif records:
            self._stage.hint_at(records)
            text = "A turn with no answer had effects. With no session, only its tools are named."
            self._bill.warn("memory_ambiguous", text)

    async def catch_up(self, resumed: str) -> None:
        """Go on from where the first try with the same tool results got to. Raises Paused."""
        launches = await self._memory.launches([self._request])
        others = [run for run in await self._runs.with_effects(launches) if run.id != resumed]
        if others:
            self._stage.skip_queue("Not run: this request was sent twice; see what follows.")
        offered = self._still_offered(launches, others)
        for other in others:
            self._stage.note_writes(other.result)
            if not client_calls(other.result):
                self._stage.show(other)
            elif other is not offered:
                self._stage.recount(other)
        if offered:
            self._stage.show(offered)

    async def first_pause(self, ours: Paused) -> Paused:
        """Of tries with the same tool results that overlap, all give the first one's calls."""
        started = self._bill.runs[1:]
        # To give way after a write would hide that write from the model.
        if ours.run not in started or self._stage.kept.writes.keys() & started:
            return ours
        launches = [one for one in await self._memory.launches([self._request]) if one.run]
        if not launches or launches[0].run == ours.run:
            return ours
        first = self._still_offered(launches, await self._runs.with_effects(launches))
        return Paused(first.id, client_calls(first.result)) if first else ours

    def _still_offered(self, launches: list[Launch], records: list[Record]) -> Record | None:
        """The first run whose calls the caller was given, unless it has said more since."""
        given = {launch.run for launch in launches if launch.heard == self._heard}
        return next((run for run in records if run.id in given and client_calls(run.result)), None)
