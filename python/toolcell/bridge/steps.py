"""What a conversation reports as it goes, and what it cost."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from toolcell.contract import Notice, Result


class Waiting(Struct, frozen=True):
    """A call that waits for an approver. Its arguments are for the approver alone."""

    run: str
    call_id: str
    server: str
    tool: str
    expires_at: datetime


class Accounting(Struct, kw_only=True):
    """The cost of one request. Tokens are as the model server counted them."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    peak_context: int = 0
    turns: int = 0
    retries: int = 0
    tool_calls: int = 0
    model_ms: float = 0
    sandbox_ms: float = 0
    tool_ms: float = 0
    wall_ms: float = 0
    runs: list[str] = []
    pending: list[Waiting] = []
    warnings: list[Notice] = []

    def warn(self, kind: str, message: str) -> None:
        if (notice := Notice(kind, message)) not in self.warnings:
            self.warnings.append(notice)

    def usage(self) -> dict[str, Any]:
        """The same tokens, as OpenAI's `usage`."""
        return {
            "prompt_tokens": self.input_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.input_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


class ModelText(Struct, frozen=True):
    """The next piece of a streamed reply. `field` is `content`, `refusal` or a reasoning field."""

    text: str
    field: str = "content"


class ScriptStarted(Struct, frozen=True):
    """The model wrote a script, and it is about to run."""

    code: str


class RunResult(Struct, frozen=True):
    """A run ended or paused."""

    result: Result


class Answer(Struct, frozen=True):
    """The last step. `message` is the assistant message to append to the conversation."""

    message: dict[str, Any]
    finish_reason: str
    accounting: Accounting

    @property
    def text(self) -> str:
        return self.message["content"] or ""


Step = ModelText | ScriptStarted | RunResult | Answer
