"""One request: model, script, output, model, until there is something to tell the caller."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from toolcell.bridge.chat import Chat, route_tools
from toolcell.bridge.errors import ChatError
from toolcell.bridge.history import (
    Backstage,
    Queued,
    ToolResults,
    digest,
    extend_key,
    is_answer,
    prefix_keys,
    restore,
    tool_results,
)
from toolcell.bridge.intent import Intent, read_intent
from toolcell.bridge.memory import Memory
from toolcell.bridge.messages import Message, bound_id, tool_call
from toolcell.bridge.model import ModelServer
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.prompt import model_request, tool_choice
from toolcell.bridge.runs import Caller, Runs
from toolcell.bridge.stage import Paused, Stage
from toolcell.bridge.steps import Accounting, Answer, ScriptStarted, Step
from toolcell.bridge.transcript import Transcript
from toolcell.bridge.tries import Tries
from toolcell.contract import Refused
from toolcell.service import Toolcell
from toolcell.store import StoreError

log = structlog.get_logger(__name__)

# How long after its time limit a request may still be retried by a client's own back-off.
_RETRY_WINDOW = 120


class Exchange:
    """Used once. `retried` says that the client has sent this same request before."""

    def __init__(
        self,
        cell: Toolcell,
        model: ModelServer,
        options: BridgeOptions,
        chat: Chat,
        caller: Caller,
        emit: Callable[[Step], None],
        *,
        retried: bool,
    ) -> None:
        self._cell = cell
        self._model = model
        self._options = options
        self._chat = chat
        self._caller = caller
        self._emit = emit
        self._retried = retried
        self._bill = Accounting()
        self._runs = Runs(cell, caller, self._bill)
        self._stage = Stage(self._bill, emit)
        self._transcript = Transcript(emit)
        grant = caller.grant
        scope = digest(grant.tenant, grant.subject, caller.policy, caller.session, chat.end_user)
        self._memory = Memory(cell.store, scope, options.memory_ttl)
        self._keys = prefix_keys(scope, chat.messages)
        self._resuming = ""
        self._may_write = False
        self._routes = route_tools(chat, cell.policies[caller.policy], fenced=options.fenced_code)

    async def run(self) -> Answer:
        """Raises only ChatError."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._options.timeout):
                try:
                    await self._prepare()
                    return await self._loop()
                except Paused as paused:
                    return await self._hand_over(paused)
        except Exception as error:
            raise self._failure(error) from None
        finally:
            bill = self._bill
            bill.wall_ms = (time.monotonic() - started) * 1000
            for name in ("wall_ms", "model_ms", "sandbox_ms", "tool_ms"):
                setattr(bill, name, round(getattr(bill, name), 1))

    def _failure(self, error: Exception) -> ChatError:
        match error:
            case ChatError():
                failure = error
            case Refused():
                failure = ChatError.of(error)
            case StoreError():
                log.warning("bridge_store_failed", error=str(error))
                failure = ChatError(503, "The store is unavailable", retry_after=1)
            case TimeoutError():
                problem = f"No answer within the bridge's limit of {self._options.timeout:g}s"
                failure = ChatError(504, problem, code="time_limit", retry=False)
            case _:
                log.error("bridge_failed", exc_info=error)
                failure = ChatError(500, "The bridge failed; the service's log says why")
        sent = [f"{run} sent {_tally(tools)}" for run, tools in self._stage.kept.writes.items()]
        sent += [f"{run} waits for approval" for run in self._stage.kept.waiting]
        if self._runs.in_flight and self._may_write:
            sent.append("a script was stopped part way, and may have sent writes")
        if sent:
            failure = failure.after_writes("; ".join(sent) + ".")
        failure.accounting = self._bill
        return failure

    async def _prepare(self) -> None:
        chat, caller, routes = self._chat, self._caller, self._routes
        given = tool_results(chat.messages)
        catalog = await self._cell.catalog(
            caller.policy, grant=caller.grant, client_tools=routes.script
        )
        self._instructions = catalog.instructions()
        # A server that is down has no tools in the catalog, and may be back within this request.
        writes = any(tool.rule.access == "write" for tool in catalog.tools)
        self._may_write = writes or bool(self._cell.servers_down())
        if routes.withheld:
            names = ", ".join(routes.withheld[:20])
            self._bill.warn("tools_withheld", f"The policy's [client] table leaves out: {names}.")

        answered = [k for k, m in zip(self._keys, chat.messages, strict=True) if is_answer(m)]
        kept = await self._memory.answers(answered)
        history = restore(chat.messages, self._keys, kept, {spec.name for spec in routes.script})
        self._history = history.messages
        self._bill.warnings += history.warnings
        if given:
            self._resuming = self._memory.pause_key(given.run, given.results)
        self._tries = Tries(
            self._memory,
            self._runs,
            self._stage,
            self._bill,
            request=self._resuming or self._keys[-1],
            heard=digest(prefix_keys("", history.interjected)),
            retry_window=self._options.timeout + _RETRY_WINDOW,
        )
        if given:
            await self._resume(given, history.interjected)
        else:
            if self._retried:
                await self._tries.refuse_repeat()
            identified = bool(caller.session or chat.end_user)
            await self._tries.recover(history.unanswered, history.waiting, identified=identified)
        await self._run_queue()
        for id in history.waiting:
            if id not in self._stage.kept.reported:
                record = await self._runs.find(id)
                self._stage.follow_up(id, record.result if record else None)

    async def _resume(self, given: ToolResults, interjected: list[Message]) -> None:
        record = await self._runs.at_rest(given.run)
        if kept := await self._memory.paused(self._resuming):
            self._stage.kept = kept
            kept.later += interjected[kept.heard :]
        else:
            self._bill.warn("memory_missing", "The steps before the paused script are not kept.")
            self._stage.kept = Backstage(later=list(interjected), turns=1)
            self._stage.stand_in(record.request.code or "")
        self._stage.kept.heard = len(interjected)
        self._stage.note_writes(record.result)
        result, used = await self._runs.answer(record, given)
        if not used:
            self._bill.warn("tool_results_unused", f"{given.run} no longer waits for these.")
        self._stage.settle(result)
        # These ids belong to one conversation, so what an earlier try did is this one's doing.
        if not used:
            await self._tries.catch_up(given.run)

    async def _run_queue(self) -> None:
        stage = self._stage
        while stage.kept.queue:
            queued = stage.kept.queue[0]
            if queued.refusal:
                stage.reply(queued.refusal)
            else:
                await self._run_script(queued)
        stage.hear_caller()

    async def _run_script(self, queued: Queued) -> None:
        seed = None
        if self._may_write:
            seed = secrets.randbits(53)
            await self._tries.note(seed=seed)
        self._emit(ScriptStarted(queued.code))
        try:
            result = await self._runs.start(queued.code, self._routes.script, seed)
        except Refused as refused:
            if refused.status not in (400, 413, 422):
                raise
            self._stage.reply(f"Not run: {refused}")
            self._stage.skip_queue()
        else:
            self._stage.settle(result)

    async def _loop(self) -> Answer:
        kept, chat = self._stage.kept, self._chat
        was_cut_off = False
        while True:
            last = kept.turns + 1 >= self._options.max_turns
            choice = tool_choice(
                chat, has_direct=bool(self._routes.direct), first=not kept.turns, last=last
            )
            if last and chat.choice != "none":
                limit = self._options.max_turns
                self._bill.warn("turn_limit", f"The model had to answer in its turn {limit}.")
            intent = await self._ask(choice, last=last)
            kept.turns += 1
            if not intent.queue:
                if chat.format and choice != "none" and intent.finish_reason == "stop":
                    intent = await self._ask("none", last=last)
                break
            if last or choice == "none" or (intent.cut_off and was_cut_off):
                break
            was_cut_off = intent.cut_off
            kept.messages.append(intent.message)
            kept.queue = intent.queue
            await self._run_queue()
        if intent.queue:
            why = "was cut off" if intent.cut_off else "came when it had to answer"
            self._bill.warn("script_not_run", f"The model's last call {why}, and was dropped.")
            del intent.message["tool_calls"]
        elif chat.stream:
            self._transcript.release(intent.message["content"])
        return await self._conclude(intent)

    async def _ask(self, choice: str | Message, *, last: bool) -> Intent:
        chat, direct = self._chat, self._routes.direct
        body = model_request(
            chat,
            self._history + self._stage.kept.messages,
            instructions=self._instructions,
            direct=list(direct.values()),
            choice=choice,
            last=last,
            fenced=self._options.fenced_code,
        )
        body |= chat.format if choice == "none" else {}
        fenced = self._options.fenced_code and chat.choice != "none"
        self._transcript.new_turn(fenced=fenced, hidden=bool(chat.format) and choice != "none")
        completion = await self._model.complete(body, self._bill, self._transcript.show)
        callable_now = direct if choice != "none" else ()
        return read_intent(completion, callable_now, fenced=fenced, token_limits=chat.token_limits)

    async def _conclude(self, intent: Intent) -> Answer:
        kept = self._stage.kept
        kept.messages.append(intent.message)
        message = dict(intent.message)
        notice = "" if self._chat.format else self._stage.approval_notice()
        if self._chat.stream:
            self._transcript.append(notice)
            message["content"] = self._transcript.content
        elif notice:
            message["content"] = f"{message['content']}\n\n{notice}".lstrip()
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        # Kept even when no script ran, or a like conversation's scripts would pass for its own.
        with self._unless_store_is_down():
            await self._memory.keep_answer(extend_key(self._keys[-1], message), kept)
        return Answer(message, intent.finish_reason, self._bill)

    async def _hand_over(self, paused: Paused) -> Answer:
        at_once = None if self._chat.parallel else 1
        key = self._memory.pause_key(paused.run, (call.call_id for call in paused.calls[:at_once]))
        with self._unless_store_is_down():
            await self._memory.keep_answer(key, self._stage.kept)
            await self._tries.note(run=paused.run, pause=key)
            if self._resuming:
                paused = await self._tries.first_pause(paused)
        message = {
            "role": "assistant",
            "content": self._transcript.content or None,
            "tool_calls": [
                tool_call(bound_id(paused.run, call.call_id), call.tool, call.arguments)
                for call in paused.calls[:at_once]
            ],
        }
        return Answer(message, "tool_calls", self._bill)

    @contextmanager
    def _unless_store_is_down(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            log.warning("bridge_store_failed", error=str(error))
            self._bill.warn("memory_not_saved", "The store is unavailable: later turns lack this.")


def _tally(tools: list[str]) -> str:
    return ", ".join(f"{tool} x{tools.count(tool)}" for tool in dict.fromkeys(tools))
