"""The model server's options, for `serve` and `ask`."""

import os
from typing import TYPE_CHECKING, Any

import click

from toolcell.cli.options import DURATION, POSITIVE, setting, together

if TYPE_CHECKING:
    from toolcell.bridge import BridgeOptions

_FIELDS = {
    "max_turns": "max_turns",
    "model_timeout": "timeout",
    "model_retries": "retries",
    "fenced_code": "fenced_code",
    "memory_ttl": "memory_ttl",
    "stream_keepalive": "keepalive",
    "max_chat_request": "max_request",
    "max_model_reply": "max_reply",
}

model_options = together(
    setting(
        "--model-url",
        metavar="URL",
        help="An OpenAI-compatible server, as in http://127.0.0.1:8000/v1. "
        "Its key is read from TOOLCELL_MODEL_KEY.",
    ),
    setting("--max-turns", type=POSITIVE, default=12, help="Model calls for one answer."),
    setting("--model-timeout", type=DURATION, default="540s", help="Time for one answer."),
    setting(
        "--model-retries",
        type=click.IntRange(min=0),
        default=2,
        help="Retries of a model call that failed.",
    ),
    setting(
        "--fenced-code", is_flag=True, help="Run fenced code, for a model with no tool parser."
    ),
)


def bridge_options(given: dict[str, Any]) -> "BridgeOptions | None":
    """The bridge's settings among a command's parameters. Raises ValueError."""
    if given["model_url"] is None:
        return None
    from toolcell.bridge import BridgeOptions

    return BridgeOptions(
        model_url=given["model_url"],
        model_key=os.environ.get("TOOLCELL_MODEL_KEY") or None,
        **{field: given[name] for name, field in _FIELDS.items() if name in given},
    )
