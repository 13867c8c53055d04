"""Under `approval = "user"`: the forms shown to the client's user, and their answers."""

import json
from collections.abc import Mapping

from mcp import types

from toolcell.contract import Decision, Pending, Result

# A longer call gets no form, because nobody should approve arguments that were cut short.
MAX_FORM_TEXT = 8000

# Some clients accept a form with no fields without asking the user, so it has a checkbox.
_FORM_SCHEMA = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Make this call", "default": False}},
    "required": ["approve"],
}


def supports_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """Whether a client shows forms. An elicitation capability with no modes means forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def approval_forms(result: Result) -> dict[str, types.ElicitRequestFormParams]:
    """A form for each waiting call that the user may decide, by call id."""
    texts = {call.call_id: _form_text(call) for call in result.pending if call.user_may_confirm}
    return {
        call_id: types.ElicitRequestFormParams(message=text, requested_schema=_FORM_SCHEMA)
        for call_id, text in texts.items()
        if len(text) <= MAX_FORM_TEXT
    }


def _form_text(call: Pending) -> str:
    name = _escape_invisible(f"{call.server}.{call.tool}")
    lines = json.dumps(call.arguments, indent=2, ensure_ascii=False).split("\n")
    return "\n".join([f"A script wants to call {name} with:", *map(_escape_invisible, lines)])


def _escape_invisible(text: str) -> str:
    """Escape whatever could hide or reorder what the user reads."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def decisions_from(answers: Mapping[str, object]) -> list[Decision]:
    """What the user decided. A form that was dismissed decides nothing."""
    return [
        Decision(call_id, True)
        if answer.action == "accept" and (answer.content or {}).get("approve") is True
        else Decision(call_id, False, "the user declined")
        for call_id, answer in answers.items()
        if isinstance(answer, types.ElicitResult) and answer.action != "cancel"
    ]
