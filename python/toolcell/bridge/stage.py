"""How runs' results enter the model's side of a conversation."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from toolcell.bridge.history import Backstage, Queued
from toolcell.bridge.messages import new_call_id, script_message, tool_message
from toolcell.bridge.runs import awaits_approval, client_calls, writes_sent
from toolcell.bridge.steps import Accounting, RunResult, Step, Waiting
from toolcell.contract import Pending, Result
from toolcell.record import Record
from toolcell.service import render

_SKIPPED = "Not run: an earlier script of this reply did not finish."
_EARLIER = "This script ran for an earlier message, and the user got no answer. Do not repeat it."


class Paused(Exception):
    """A run needs the caller's tools, so the request ends here with tool calls."""

    def __init__(self, run: str, calls: list[Pending]) -> None:
        self.run = run
        self.calls = calls


class Stage:
    """Gives each call at the head of the queue its tool message."""

    def __init__(self, bill: Accounting, emit: Callable[[Step], None]) -> None:
        self.kept = Backstage()
        self._bill = bill
        self._emit = emit

    def reply(self, text: str) -> None:
        self.kept.messages.append(tool_message(self.kept.queue.pop(0).id, text))

    def skip_queue(self, why: str = _SKIPPED) -> None:
        while self.kept.queue:
            self.reply(self.kept.queue[0].refusal or why)

    def hear_caller(self) -> None:
        self.kept.messages += self.kept.later
        self.kept.later = []

    def stand_in(self, code: str) -> None:
        """Queue a call that the model did not just make, so that a result has a place."""
        id = new_call_id()
        self.kept.messages.append(script_message(id, code))
        self.kept.queue.append(Queued(id, code))

    def note_writes(self, result: Result) -> None:
        if sent := writes_sent(result):
            self.kept.writes[result.id] = sent

    def settle(self, result: Result) -> None:
        """Tell the model what became of the script at the head of the queue. Raises Paused."""
        self._emit(RunResult(result))
        self.note_writes(result)
        self._note_approvals(result)
        if calls := client_calls(result):
            raise Paused(result.id, calls)
        self.reply(render(result))
        if result.status == "paused" and result.id not in self.kept.waiting:
            self.kept.waiting.append(result.id)
        if result.status != "ok":
            self.skip_queue()

    def show(self, record: Record) -> None:
        """Put in a run that an earlier try of this request started. Raises Paused."""
        self.stand_in(record.request.code or "")
        self.settle(record.result)

    def recount(self, record: Record) -> None:
        """Show the model a run of a turn that got no answer. Its calls are not offered again."""
        result = record.result
        self.stand_in(record.request.code or "")
        self._note_approvals(result)
        if awaits_approval(result):
            self.kept.waiting.append(result.id)
        elif calls := client_calls(result):
            names = ", ".join(dict.fromkeys(call.tool for call in calls))
            ending = f"It stopped for good at {names}: no result came, so the outcome is unknown."
            self.reply(f"{_EARLIER}\n{render(replace(result, status='error'))}\n{ending}")
            return
        self.reply(f"{_EARLIER}\n{render(result)}")

    def hint_at(self, records: Sequence[Record]) -> None:
        """As `recount`, for runs that may be another person's: only their tools are named."""
        names = {name for record in records for name in writes_sent(record.result)}
        for result in (record.result for record in records):
            names |= {f"{call.server}.{call.tool}" for call in result.pending}
            names |= {f"client.{call.tool}" for call in result.calls if call.server == "client"}
        self.stand_in("# not shown")
        self.reply(
            "An earlier message got no answer. Its scripts may have called, or asked approval for: "
            f"{', '.join(sorted(names))}. Check before you repeat any of these."
        )

    def follow_up(self, id: str, result: Result | None) -> None:
        """Bring the model the outcome of a run that waited for approval. Raises Paused."""
        if result and result.status in ("paused", "running") and not client_calls(result):
            self._note_approvals(result)
            return
        self.stand_in(f"get_run({id!r})")
        self.kept.reported.append(id)
        if result:
            self.settle(result)
        else:
            self.reply("This run's record is no longer kept, so its outcome is unknown.")

    def _note_approvals(self, result: Result) -> None:
        self._bill.pending += [
            Waiting(result.id, call.call_id, call.server, call.tool, call.expires_at)
            for call in result.pending
            if call.reason == "approval"
        ]

    def approval_notice(self) -> str:
        """A line for each run that this answer leaves waiting, whatever the model says of it."""
        return "\n".join(f"[Waiting for approval: run {id}]" for id in self.kept.waiting)
