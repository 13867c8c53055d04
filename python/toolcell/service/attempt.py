"""One pass of a script through its engine: a new run, a resumed one, or a replay."""

import asyncio
import time

import msgspec
import structlog

from toolcell.broker import Errand, Journal, RunHost
from toolcell.broker.errand import Ended
from toolcell.contract import Error, Notice, Result
from toolcell.engines.base import Engine, EngineUnavailable, Job, Outcome
from toolcell.script import Script, TooComplex, prepare
from toolcell.service import preflight
from toolcell.service.conclusion import conclude
from toolcell.service.toolbox import prepare_skill

# Below these, the work is over sooner than a thread could take it up.
_SMALL_SCRIPT = 2048
_SMALL_RESULTS = 100_000
# A run that lasts this long gets its row in the store, to be seen and cancelled from any replica.
_VISIBLE_AFTER = 1.0

SHUT_DOWN = Error("interrupted", "The service shut down during the run.")

_log = structlog.get_logger("toolcell")


class Attempt:
    """`run` is awaited once, in a task that only `stop` may cancel."""

    def __init__(self, errand: Errand, journal: Journal, engine: Engine, *, first: bool) -> None:
        self.errand, self.journal = errand, journal
        self._engine, self._first = engine, first
        self._host = RunHost(errand, journal, self._interrupt)
        self._interruptible: asyncio.Task[object] | None = None
        self._notices: tuple[Notice, ...] = ()
        errand.tenure.on_lost = self.stop

    def stop(self, error: Error) -> None:
        self._host.stop(error)

    def hurry(self) -> None:
        """Wait only briefly for the writes in flight."""
        self._host.hurry()

    def footprint(self) -> int:
        resident = self._host.meter.resident
        return self.journal.usage.bytes_read + (resident() if resident else 0)

    def _interrupt(self) -> None:
        if task := self._interruptible:
            self._interruptible = None
            task.cancel()

    async def run(self) -> Result:
        errand, host, began = self.errand, self._host, time.perf_counter()
        visible = None
        if not errand.offline:
            loop = asyncio.get_running_loop()
            visible = loop.call_later(_VISIBLE_AFTER, errand.tenure.begin_soon)
        outcome = Outcome() if host.stopped else await self._until_stopped()
        if visible:
            visible.cancel()
        await host.close()
        errand.tenure.on_lost = lambda error: None

        concluding = outcome, host, self.journal, errand, self._notices
        if outcome.failure and self.journal.usage.bytes_read > _SMALL_RESULTS:
            result = await asyncio.to_thread(conclude, *concluding)
        else:
            result = conclude(*concluding)
        self.journal.ending = host.ending
        usage = result.usage
        usage.wall_ms = round(usage.wall_ms + (time.perf_counter() - began) * 1000, 3)
        return result

    async def _until_stopped(self) -> Outcome:
        task = self._interruptible = asyncio.current_task()
        assert task is not None
        outcome = Outcome()
        try:
            try:
                outcome = await self._execute()
            finally:
                interrupted, self._interruptible = self._interruptible is None, None
            if interrupted:
                await asyncio.sleep(0)  # The cancellation may still be on its way.
        except asyncio.CancelledError:
            task.uncancel()
            if not self._host.stopped:
                self.stop(SHUT_DOWN)
        return outcome

    async def _execute(self) -> Outcome:
        try:
            outcome = await self._engine.run(await self._job(), self._host)
            if outcome.failure is None and not self._host.output.truncated:
                await self._host.finish_calls()
            return outcome
        except Ended as ended:
            self.stop(ended.error)
        except TooComplex as error:
            self.stop(Error("syntax", str(error)))
        except EngineUnavailable as error:
            self.stop(Error("internal", f"The sandbox could not start: {error}."))
        except Exception:
            _log.exception("run_failed", run=self.errand.run_id)
            self.stop(Error("internal", "The host failed during the run."))
        return Outcome()

    async def _job(self) -> Job:
        journal, request = self.journal, self.journal.request
        script: Script
        if len(journal.code) <= _SMALL_SCRIPT:
            script = prepare(journal.code)
        else:
            script = await asyncio.to_thread(prepare, journal.code)
        self._notices = script.warnings
        if self._first:
            journal.program = preflight.inspect(script, self.errand.catalog())
        elif journal.program is None:
            raise Ended(journal.ending or Error("internal", "The run never started."))
        program = journal.program
        return Job(
            script=script,
            limits=self.errand.limits,
            seed=request.seed or 0,
            inputs=msgspec.json.encode(request.inputs),
            tools=program.tools,
            servers=program.servers,
            writes=program.writes,
            skills={name: prepare_skill(source) for name, source in program.skills.items()},
        )
