"""Failures in the shape that OpenAI clients read."""

from typing import Any

from toolcell.contract import Refused

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def clients_retry(status: int) -> bool:
    """Whether an OpenAI client sends the request again, by itself, on this status."""
    return status in (408, 409, 429) or status >= 500


class ChatError(Exception):
    """A request got no answer. `retry` says whether sending it again is safe and may help."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str | None = None,
        param: str | None = None,
        code: str | int | None = None,
        retry: bool = True,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        fallback = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.kind = kind or _TYPES.get(status, fallback)
        self.param = param
        self.code = code
        self.retry = retry and clients_retry(status)
        self.retry_after = retry_after
        self.accounting: Any = None

    @classmethod
    def of(cls, refused: Refused) -> "ChatError":
        return cls(
            refused.status, str(refused), param=refused.field, retry_after=refused.retry_after
        )

    def after_writes(self, writes: str) -> "ChatError":
        """The same failure, told so that no client repeats the writes."""
        return ChatError(
            424 if clients_retry(self.status) else self.status,
            f"{str(self).rstrip('.')}. Do not send this request again: {writes}",
            kind=self.kind,
            param=self.param,
            code="failed_after_writes",
        )

    def body(self) -> dict[str, Any]:
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}
        return {"error": error} | ({"toolcell": self.accounting} if self.accounting else {})
