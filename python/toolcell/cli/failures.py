"""Exit statuses, and how an ordinary mistake becomes one line."""

import contextlib
from collections.abc import Iterator

import click

from toolcell.cli.terminal import one_line, tell
from toolcell.contract import Refused

FAILED = 1
NOT_DONE = 2
PAUSED = 3
INTERRUPTED = 130


class Failure(click.ClickException):
    """The command could not do what was asked."""

    exit_code = NOT_DONE

    def __init__(self, message: object) -> None:
        super().__init__(one_line(str(message)))


def _is_ordinary(error: Exception) -> bool:
    from toolcell.engines.base import EngineUnavailable
    from toolcell.policy import PolicyError

    if isinstance(error, Refused | PolicyError | EngineUnavailable):
        return True
    # SQLAlchemy is slow to import, so this comes last.
    from toolcell.store import StoreError

    return isinstance(error, StoreError)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn what a user can put right into a Failure. A fault of ours keeps its traceback."""
    try:
        yield
    except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
        raise
    except KeyboardInterrupt:
        tell("Interrupted.")
        raise click.exceptions.Exit(INTERRUPTED) from None
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise Failure(f"{place}{error.strerror or error}") from None
    except Exception as error:
        if _is_ordinary(error):
            raise Failure(error) from None
        raise


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Around code whose ValueError is about the user's settings."""
    try:
        yield
    except ValueError as error:
        raise Failure(error) from None
