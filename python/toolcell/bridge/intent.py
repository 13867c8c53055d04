"""What a reply of the model asks for: an answer, direct calls, or scripts. Pure."""

from collections.abc import Collection

import msgspec
from msgspec import Struct

from toolcell.bridge.completion import Completion, ModelCall
from toolcell.bridge.fenced import find_block
from toolcell.bridge.history import Queued
from toolcell.bridge.messages import EXECUTE, Message, new_call_id, parse_bound_id, tool_call

MAX_SCRIPTS = 8

_CUT_OFF = "Not run: your reply was cut off. Write a shorter script."
_AFTER_SCRIPT = "Not sent: it came with other calls. Read their output, then call it by itself."
_BROKEN = "Not sent: its arguments are not a JSON object. Make the call again."
_TOO_MANY = f"Not run: one reply runs at most {MAX_SCRIPTS} scripts. Put the work in one."


class _Arguments(Struct):
    code: str


class Intent(Struct, frozen=True):
    """`message` is the reply as the model sees it later. With no `queue`, it is the answer."""

    message: Message
    queue: list[Queued]
    finish_reason: str
    cut_off: bool = False


def _well_formed(call: ModelCall) -> bool:
    try:
        msgspec.json.decode(call.arguments, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError):
        return False
    return True


def _queued(call: ModelCall, direct: Collection[str]) -> Queued:
    if call.name in direct:
        return Queued(call.id, refusal=_AFTER_SCRIPT if _well_formed(call) else _BROKEN)
    if call.name != EXECUTE:
        advice = f"The listed functions are called from a script, through {EXECUTE}."
        return Queued(call.id, refusal=f"Not run: there is no tool {call.name[:80]!r}. {advice}")
    try:
        return Queued(call.id, msgspec.json.decode(call.arguments, type=_Arguments).code)
    except (msgspec.MsgspecError, RecursionError) as error:
        return Queued(call.id, refusal=f'Not run: expected {{"code": "..."}}. {error}')


def _as_history(call: ModelCall) -> Message:
    # Servers parse the arguments of earlier calls, and refuse a request where they cannot.
    return tool_call(call.id, call.name or EXECUTE, call.arguments if _well_formed(call) else {})


def read_intent(
    completion: Completion, direct: Collection[str], *, fenced: bool, token_limits: tuple[int, ...]
) -> Intent:
    message: Message = {"role": "assistant", **completion.text}
    calls = completion.calls
    # Some servers report `tool_calls` for any reply that holds a call, even one that they cut.
    ending = "length" if completion.reached(token_limits) else completion.finish_reason
    cut_off = completion.cut_off or ending == "length"
    if fenced and not calls and (block := find_block(message["content"])):
        message["content"] = block.before
        calls = [ModelCall("", EXECUTE, msgspec.json.encode({"code": block.code}).decode())]
        cut_off |= not block.closed
    ending = ending if ending in ("stop", "content_filter") else "length" if cut_off else "stop"
    if not calls:
        return Intent(message, [], ending)

    seen = {""}
    for call in calls:
        if call.id in seen or parse_bound_id(call.id):
            call.id = new_call_id()
        seen.add(call.id)
        call.arguments = call.arguments if call.arguments.strip() else "{}"
    if cut_off:
        message["tool_calls"] = [tool_call(call.id, call.name or EXECUTE, {}) for call in calls]
        queue = [Queued(call.id, refusal=_CUT_OFF) for call in calls]
        return Intent(message, queue, "length" if ending == "stop" else ending, cut_off=True)
    message["tool_calls"] = list(map(_as_history, calls))
    if all(call.name in direct and _well_formed(call) for call in calls):
        return Intent(message, [], "tool_calls")
    queue = [_queued(call, direct) for call in calls[:MAX_SCRIPTS]]
    queue += [Queued(call.id, refusal=_TOO_MANY) for call in calls[MAX_SCRIPTS:]]
    return Intent(message, queue, "length")
