"""What a caller of the catalog may catch. Each message is safe to show."""

from typing import Literal

Cause = Literal["denied", "missing", "ambiguous", "down"]


class NoSuchTool(Exception):
    """A name leads to no tool that may be called. `server` and `tool` are a best effort."""

    def __init__(
        self, message: str, *, cause: Cause, server: str, tool: str, hint: str | None = None
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.server = server
        self.tool = tool
        self.hint = hint


class BadArguments(Exception):
    """A call does not fit its tool. `hint` holds the signature."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class BadSchema(Exception):
    """A JSON Schema is malformed, refers outside itself, or is past a limit."""


class PagingError(Exception):
    """`paginate` cannot tell where the items or the next page are."""
