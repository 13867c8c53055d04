"""Under `approval = "user"`: the forms shown to the client's user, and their answers."""

import json
from collections.abc import Mapping

from mcp import types

from toolcell.contract import Decision, Pending, Result

# Nobody should approve arguments that they were shown only in part.
MAX_QUESTION = 8000

# Some clients accept a form with no fields without asking the user, so it has a checkbox.
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Make this call", "default": False}},
    "required": ["approve"],
}


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    """Whether a client shows forms. An elicitation capability with no modes means forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def questions(result: Result) -> dict[str, types.ElicitRequestFormParams]:
    """A form for each waiting call that the user may decide, by call id."""
    texts = {call.call_id: _question(call) for call in result.pending if call.user_may_confirm}
    return {
        call_id: types.ElicitRequestFormParams(message=text, requested_schema=_FORM)
        for call_id, text in texts.items()
        if len(text) <= MAX_QUESTION
    }


def _question(call: Pending) -> str:
    name = _visible(f"{call.server}.{call.tool}")
    lines = json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n")
    return "\n".join([f"A script wants to call {name} with:", *map(_visible, lines)])


def _visible(text: str) -> str:
    """Escape whatever could hide or reorder what the user reads."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def decisions(answers: Mapping[str, object]) -> list[Decision]:
    """What the user decided. A form that was dismissed decides nothing."""
    return [
        Decision(call_id, True)
        if answer.action == "accept" and (answer.content or {}).get("approve") is True
        else Decision(call_id, False, "the user declined")
        for call_id, answer in answers.items()
        if isinstance(answer, types.ElicitResult) and answer.action != "cancel"
    ]
