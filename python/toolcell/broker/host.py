"""The host that an engine talks to: the clock, the order of answers, and when a run must stop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
import structlog

from toolcell.broker.deadline import Deadline
from toolcell.broker.door import Arguments, Door, Held, fail
from toolcell.broker.errand import Ended, Errand
from toolcell.broker.journal import Entry, Journal
from toolcell.broker.ledger import Ledger, over_limit
from toolcell.broker.output import Output
from toolcell.broker.replay import Replay
from toolcell.catalog import NoSuchTool
from toolcell.contract import MAX_ARGUMENTS, MAX_NESTING, Call, Error, nests_deeper
from toolcell.engines.base import BROKEN_LINK, NO_CALL, Delivery, Invocation, Meter, Stream
from toolcell.limits import show_size
from toolcell.record import digest

# How long past its timeout a run waits to learn what became of a write.
_WRITE_GRACE = 2.0
_read_arguments = msgspec.json.Decoder(tuple[list[Any], dict[str, Any]]).decode
_DIVERGED = Error(
    "diverged",
    "Run again from its record, the script did not make the same calls, so it was stopped.",
    hint="The order of a set can change with the runtime: loop over sorted(...) instead.",
)
_NO_REPEAT = "the script stopped waiting for this same write, but it had been sent"
_GARBLED = Error("exception", BROKEN_LINK)


def _parse(arguments: str) -> Arguments | str:
    """The arguments, or what is wrong with them."""
    if len(arguments) > MAX_ARGUMENTS:
        return f"the arguments are larger than {show_size(MAX_ARGUMENTS)}"
    try:
        given = _read_arguments(arguments)
    except (ValueError, RecursionError) as error:
        return f"the arguments are not JSON: {error}"
    if len(arguments) > 2 * MAX_NESTING and nests_deeper(given, MAX_NESTING):
        return f"the arguments nest deeper than {MAX_NESTING} levels"
    return given


class RunHost:
    """Implements `Host` for one attempt. It calls `interrupt` to have the engine cancelled."""

    def __init__(self, errand: Errand, journal: Journal, interrupt: Callable[[], None]) -> None:
        assert journal.request.now is not None
        self.meter = Meter()
        self.output = Output(errand.limits.output)
        self.now_ns = round(journal.request.now.timestamp() * 1e6) * 1000
        self.ending: Error | None = None
        self.paused = False
        self.unawaited: list[Entry] = []

        self._errand, self._journal, self._interrupt = errand, journal, interrupt
        self._loop = asyncio.get_running_loop()
        self._ledger = Ledger(journal, errand.limits)
        self._door: Door | None = None
        self._closed = False
        self._resumed = bool(journal.entries)
        self._replay = Replay(journal)
        self._seen: set[int] = set()
        self._open: dict[int, Entry] = {}
        self._ready: dict[int, Entry] = {}
        self._held: list[tuple[int, Entry, Invocation, Arguments]] = []
        self._tasks: dict[int, tuple[asyncio.Task[None], Entry]] = {}
        self._unanswered: dict[int, int] = {}
        self._unanswered_bytes = 0
        self._given_up: set[str] = set()
        self._answers = self._sleeps = 0
        self._waiter: asyncio.Future[None] | None = None
        self._patience: list[asyncio.TimerHandle] = []
        self._deadline = Deadline(errand.limits.timeout, journal.elapsed, self._time_out)
        if not self._resumed:
            self._go_live()

    @property
    def stopped(self) -> bool:
        return self.paused or self.ending is not None

    def stop(self, error: Error) -> None:
        """End the run. The first reason stands."""
        if self.ending is None and not self._closed:
            self.ending, paused, self.paused = error, self.paused, False
            self._call_off()
            if not paused:
                self._interrupt()

    def _call_off(self) -> None:
        """Cancel every call but the writes that are already logged."""
        for task, entry in self._tasks.values():
            if not (entry.sent or task.cancelling() or task is asyncio.current_task()):
                task.cancel()

    def write(self, stream: Stream, text: str) -> bool:
        return not self.stopped and self.output.write(stream, text)

    def start(self, invocation: Invocation) -> None:
        if self.stopped:
            return
        if invocation.id in self._seen or invocation.id == NO_CALL:
            return self.stop(_GARBLED)
        self._seen.add(invocation.id)
        try:
            self._start(invocation)
        except Ended as ended:
            self.stop(ended.error)

    def _start(self, asked: Invocation) -> None:
        given = _parse(asked.arguments)
        key = digest(asked.via, asked.name, asked.paged, given)[:32]
        entry = self._replay.match(key, asked.id) or self._new_entry(key, asked)
        self._open[asked.id] = entry
        if isinstance(given, str) and entry.state == "open":
            fail(entry, "error", given)
        elif key in self._given_up and entry.state == "open":
            fail(entry, "denied", _NO_REPEAT)
        if entry.state == "done":
            if entry.order is None and not self._errand.offline:
                self._ready[asked.id] = entry
        elif entry.state != "cancelled" and not isinstance(given, str):
            self._unanswered[asked.id] = len(asked.arguments)
            self._unanswered_bytes += len(asked.arguments)
            if self._unanswered_bytes > self._errand.limits.memory // 4:
                raise Ended(over_limit("memory", self._errand.limits, entry.line))
            self._launch(asked.id, entry, asked, given)
        if self._held and not self._replay.writes_left:
            held, self._held = self._held, []
            for waiting in held:
                self._launch(*waiting)

    def _new_entry(self, key: str, asked: Invocation) -> Entry:
        journal = self._journal
        if self._errand.offline:
            raise Ended(journal.ending or _DIVERGED)
        line = asked.line if asked.line and 0 < asked.line <= len(journal.code) else None
        entry = Entry(number=len(journal.entries), key=key, line=line, paged=asked.paged)
        if asked.via == "helper":
            self._ledger.count_helper(line)
        else:
            self._ledger.count_call(line)
            self._go_live()
            entry.call = call = Call(
                server="",
                tool=asked.name[:200],
                access="read",
                status="cancelled",
                call_id=f"c{journal.usage.tool_calls}",
                line=line,
                start_ms=round(self._deadline.elapsed * 1000, 3),
            )
            # Named now, so that one which is cancelled before it reaches the door is listed well.
            try:
                tool = self._errand.catalog().resolve(asked.via, asked.name)
                call.server, call.tool, call.access = tool.server, tool.name, tool.rule.access
            except NoSuchTool:
                call.tool = self._the_door().without_secrets(call.tool)
        journal.entries.append(entry)
        return entry

    def _launch(self, id: int, entry: Entry, asked: Invocation, given: Arguments) -> None:
        if not self._errand.offline and id in self._open:
            task = self._loop.create_task(self._handle(id, entry, asked, given))
            self._tasks[id] = task, entry
            task.add_done_callback(lambda _: self._finished(id, task))

    def _the_door(self) -> Door:
        """Made on first use, since many runs call nothing."""
        self._door = self._door or Door(
            self._errand, self._journal, self._ledger, lambda: not self._replay.writes_left
        )
        return self._door

    async def _handle(self, id: int, entry: Entry, asked: Invocation, given: Arguments) -> None:
        door = self._the_door()
        try:
            await door.handle(entry, asked, given)
        except Held:
            self._held.append((id, entry, asked, given))
        except Ended as ended:
            self.stop(ended.error)
        except Exception:
            structlog.get_logger("toolcell").exception("call_failed", run=self._errand.run_id)
            self.stop(Error("internal", "The host failed while handling a call.", entry.line))
        if entry.state == "done":
            self._unanswered_bytes -= self._unanswered.pop(id, 0)
            if id in self._open:
                self._ready[id] = entry
        self._finished(id, asyncio.current_task())

    def _finished(self, id: int, task: object) -> None:
        if id in self._tasks and self._tasks[id][0] is task:
            del self._tasks[id]
            self._wake()

    def cancel(self, id: int) -> None:
        if (entry := self._open.pop(id, None)) is None:
            return
        self._ready.pop(id, None)
        self._replay.forget(entry)
        self._unanswered_bytes -= self._unanswered.pop(id, 0)
        if entry.sent:
            self._given_up.add(entry.key)
        if not entry.sent and entry.state != "done":
            if id in self._tasks:
                self._tasks[id][0].cancel()
            self._abandon(entry)

    def _abandon(self, entry: Entry) -> None:
        entry.state, entry.pending = "cancelled", None
        if entry.call and entry.call.status == "pending":
            entry.call.status = "cancelled"

    async def wait(self, only: int | None = None, until_ns: int | None = None) -> Delivery | None:
        if not self.stopped:
            if until_ns is not None and self._replay.sleep_comes_first(self._sleeps):
                self._sleep_ends(until_ns)
                return None
            if found := self._replay.next_answer(only):
                self.now_ns = max(self.now_ns, found[1].at_ns)
                return self._deliver(*found)
            self._go_live()

        began = time.monotonic_ns()
        while True:
            now = self.now_ns + max(time.monotonic_ns() - began, 1)
            if not self.stopped:
                if (id := self._next_ready(only)) is not None:
                    self.now_ns = now if until_ns is None else max(self.now_ns, min(now, until_ns))
                    return self._deliver(id, self._ready.pop(id))
                if not self._tasks:
                    self._stall(only, sleeping=until_ns is not None)
            if until_ns is None or self.stopped:
                await self._until_woken(None)
            elif now < until_ns:
                await self._until_woken((until_ns - now) / 1e9)
            else:
                self._sleep_ends(until_ns)
                return None

    def _next_ready(self, only: int | None) -> int | None:
        """A refusal may end the script, so it waits for the calls that were approved with it."""
        for id in self._ready if only is None else self._ready.keys() & {only}:
            if not self._decided(self._ready[id], "refused") or not any(
                self._decided(entry, "approved") for _, entry in self._tasks.values()
            ):
                return id
        return None

    def _decided(self, entry: Entry, state: str) -> bool:
        approval = self._errand.approvals.get(entry.call.call_id) if entry.call else None
        return approval is not None and approval.state == state

    def _stall(self, only: int | None, *, sleeping: bool) -> None:
        """Nothing is in flight, so unless a sleep ends, nothing will answer the script."""
        wanted = self._open.values() if only is None else filter(None, [self._open.get(only)])
        if self._errand.offline:
            self.stop(self._journal.ending or _DIVERGED)
        elif not self._replay.writes_left and any(entry.pending for entry in wanted):
            self.paused = True
            self._interrupt()
        elif not sleeping:
            self.stop(_DIVERGED if self._replay.writes_left or self._resumed else _GARBLED)

    def _deliver(self, id: int, entry: Entry) -> Delivery:
        del self._open[id]
        entry.order, entry.sleeps, entry.at_ns = self._answers, self._sleeps, self.now_ns
        self._answers += 1
        message = f"{entry.message}\n{entry.hint}" if entry.hint else entry.message
        return Delivery(id, entry.value, entry.error, message, entry.read_ahead)

    def _sleep_ends(self, until_ns: int) -> None:
        self._sleeps += 1
        self.now_ns = max(self.now_ns, until_ns)

    async def _until_woken(self, seconds: float | None) -> None:
        self._waiter = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self._wake)
        try:
            await self._waiter
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _go_live(self) -> None:
        if not self._errand.offline:
            self._deadline.go_live()

    def _time_out(self) -> None:
        lines = (entry.line for entry in self._open.values() if entry.state == "open")
        self.stop(over_limit("timeout", self._errand.limits, next(lines, None)))

    async def finish_calls(self) -> None:
        """After a script that ended well: see its calls through, though it awaited none."""
        left = list(self._open.values())
        while any(entry.state != "cancelled" for entry in self._open.values()):
            await self.wait()
        self.unawaited = left

    def hurry(self) -> None:
        """The service is going down, so a write's answer gets only a little longer."""
        self._give_up_in(_WRITE_GRACE)

    def _give_up_in(self, seconds: float) -> None:
        self._patience += [
            self._loop.call_later(seconds, task.cancel) for task, _ in self._tasks.values()
        ]

    async def close(self) -> None:
        """Cancel what can be cancelled, and wait to learn what became of each write."""
        self._deadline.cancel()
        if self._replay.writes_left and self.ending is None:
            self.ending, self.paused = _DIVERGED, False
        if self._tasks:
            tasks = [task for task, _ in self._tasks.values()]
            self._call_off()
            self._give_up_in(self._deadline.left + _WRITE_GRACE)
            await asyncio.wait(tasks)
        for timer in self._patience:
            timer.cancel()
        for entry in self._journal.entries:
            if not entry.sent and entry.state != "done" and not (self.paused and entry.pending):
                self._abandon(entry)
        self._replay.close()
        # Without these two the run is no cycle, and is freed at once.
        self._closed, self._door, self._interrupt = True, None, lambda: None
        self._journal.sleeps, self._journal.elapsed = self._sleeps, self._deadline.elapsed
