"""From the messages that a caller sees to those that the model sees. Pure."""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct

from toolcell.bridge.errors import ChatError
from toolcell.bridge.messages import (
    Message,
    attachments_of,
    bound_calls,
    calls_of,
    is_bound_result,
    parse_bound_id,
    script_message,
    text_of,
    tool_message,
)
from toolcell.contract import Notice


class Queued(Struct, frozen=True):
    """A call of the model's that needs its tool message: a script to run, or a `refusal`."""

    id: str
    code: str = ""
    refusal: str | None = None


class Backstage(Struct, kw_only=True):
    """The model's side of one answer, which can span several requests."""

    messages: list[Message] = []
    queue: list[Queued] = []
    later: list[Message] = []
    """The caller's messages that came while a script was paused. They follow its output."""
    heard: int = 0
    """How many such messages there have been."""
    turns: int = 0
    writes: dict[str, list[str]] = {}
    """By run: the write tools that it called."""
    waiting: list[str] = []
    reported: list[str] = []
    """Runs that this answer left waiting for approval, and those whose outcome it learned."""


class ToolResults(Struct, frozen=True):
    """What a request brings for a paused run. `results` is by the run's own call ids."""

    run: str
    results: dict[str, str]


class History(Struct, kw_only=True):
    messages: list[Message] = []
    waiting: list[str] = []
    warnings: list[Notice] = []
    interjected: list[Message] = []
    """What the caller added since the current answer's first pause."""
    unanswered: list[str] = []
    """The keys of earlier requests that may have been sent since the last known answer."""


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def _essence(message: Message) -> object:
    """A message, less what clients change as they store it and send it back."""
    if is_bound_result(message):
        return message["tool_call_id"]
    calls = [(call["id"], call["function"]["name"]) for call in calls_of(message)]
    text = text_of(message).strip()
    return message["role"], text, attachments_of(message), calls, message.get("tool_call_id")


def extend_key(key: str, message: Message) -> str:
    return digest(key, _essence(message))


def prefix_keys(scope: str, messages: Sequence[Message]) -> list[str]:
    """For each message, a key of the conversation up to and including it."""
    key = scope
    return [key := extend_key(key, message) for message in messages]


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not bound_calls(message)


def tool_results(messages: Sequence[Message]) -> ToolResults | None:
    """The results after the last assistant message, if a script asked. Raises ChatError."""
    last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    given = {m["tool_call_id"]: m for m in messages[last + 1 :] if is_bound_result(m)}
    asked = [call["id"] for call in bound_calls(messages[last])] if last >= 0 else []
    if missing := [id for id in asked if id not in given]:
        problem = f"messages: no tool message answers the call {missing[0][:80]}"
        raise ChatError(400, problem, param="messages")
    if any(map(attachments_of, given.values())):
        raise ChatError(400, "messages: a script takes only text from a tool", param="messages")
    named = [(ids, message) for id, message in given.items() if (ids := parse_bound_id(id))]
    runs = {run for (run, _), _ in named}
    if len(runs) > 1:
        raise ChatError(400, "messages: the tool messages are for several runs", param="messages")
    if not runs:
        return None
    return ToolResults(runs.pop(), {call: text_of(message) for (_, call), message in named})


def _sameness(kept: Backstage) -> str:
    """Equal for two answers that differ only in the ids of the model's calls."""
    said = [
        (message["role"], message.get("content"), [c["function"] for c in calls_of(message)])
        for message in kept.messages
    ]
    return digest(said, kept.waiting, kept.reported)


def _visible(messages: Sequence[Message]) -> list[Message]:
    """Messages, less the calls that scripts made and their results."""
    kept = []
    for message in messages:
        if not bound_calls(message):
            kept += [] if is_bound_result(message) else [message]
        elif own := [call for call in calls_of(message) if not parse_bound_id(call["id"])]:
            kept.append(message | {"tool_calls": own})
    return kept


def _stand_in(key: str, paused: Sequence[Message]) -> list[Message]:
    names = sorted({call["function"]["name"] for m in paused for call in bound_calls(m)})
    note = (
        f"Scripts ran here and called {', '.join(names) or 'tools'}. Their code and output are "
        "no longer kept. Read again what you need, and do not repeat their writes."
    )
    id = f"call_{key[:24]}"
    return [script_message(id, "# no longer kept"), tool_message(id, note)]


def restore(
    messages: Sequence[Message],
    keys: Sequence[str],
    kept: Mapping[str, Sequence[Backstage]],
    script_tools: Collection[str],
) -> History:
    """Put what the model did in place of each answer that it gave."""
    history = History()
    paused: list[Message] = []
    waiting: dict[str, None] = {}
    missing = ambiguous = foreign = 0
    for message, key in zip(messages, keys, strict=True):
        if kept.get(key):
            history.unanswered = []
        # Every conversation of an agent starts with the same system message.
        elif key != keys[-1] and (key != keys[0] or message["role"] == "user"):
            history.unanswered.append(key)
        if not is_answer(message):
            is_paused = paused or bound_calls(message) or is_bound_result(message)
            (paused if is_paused else history.messages).append(message)
            continue
        found = kept.get(key, ())
        if len(found) == 1 or len(set(map(_sameness, found))) == 1:
            history.messages += found[0].messages
            for run in found[0].reported:
                waiting.pop(run, None)
            waiting |= dict.fromkeys(found[0].waiting)
        else:
            ambiguous += bool(found)
            missing += not found
            foreign += any(call["function"]["name"] in script_tools for call in calls_of(message))
            history.messages += _stand_in(key, paused) if paused else []
            history.messages += _visible([*paused, message])
        paused = []
    history.waiting = list(waiting)
    history.interjected = _visible(paused)
    for count, kind, what in (
        (missing, "memory_missing", "expired, were edited or came from elsewhere: no scripts"),
        (ambiguous, "memory_ambiguous", "also fit another conversation: no scripts"),
    ):
        if count:
            history.warnings.append(Notice(kind, f"{count} earlier answer(s) {what} restored."))
    if foreign:
        text = "The model was shown tool results whose call ids did not come from a script."
        history.warnings.append(Notice("tool_results_shown", text))
    return history
