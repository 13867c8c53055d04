"""Runs the service inside this process, for the length of one command."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from toolcell import logs
from toolcell.cli.failures import Failure
from toolcell.cli.terminal import warn
from toolcell.policy import Policy, load_policies, parse_policy

if TYPE_CHECKING:
    from toolcell.service import Settings, Toolcell

T = TypeVar("T")

_LEVELS = ("debug", "info", "warning", "error")


def policies_at(path: Path | None, *, secrets: bool = True) -> dict[str, Policy]:
    """A policy file or a folder of them. With no path, a policy that allows no tool."""
    if path is None:
        return {"default": parse_policy("version = 1", name="default")}
    return load_policies(path, secrets=secrets)


def one_policy(path: Path | None) -> Policy:
    first, *others = policies_at(path).values()
    if others:
        raise Failure(f"{path}: holds several policies; name one file")
    return first


def log_little() -> None:
    """A command says for itself what went wrong, so the log is for when that is not enough."""
    level = os.environ.get("TOOLCELL_LOG_LEVEL", "").lower()
    logs.configure_logging(level if level in _LEVELS else "error")


def complete(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. SIGTERM, like Ctrl-C, cancels it, so that its servers and its record close."""

    async def stoppable() -> T:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await work

    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    try:
        return runner.run(stoppable())
    except asyncio.CancelledError:
        raise click.exceptions.Exit(128 + signal.SIGTERM) from None
    finally:
        runner.close()


@contextlib.asynccontextmanager
async def started(
    policies: dict[str, Policy], settings: "Settings", reload_from: Path | None = None
) -> AsyncIterator["Toolcell"]:
    """A service that is closed afterwards, even if it was cancelled while it started."""
    from toolcell.service import Toolcell

    cell = Toolcell(policies, settings, reload_from=reload_from)
    try:
        await cell.start()
        yield cell
    finally:
        await cell.close()


def warn_of_servers(cell: "Toolcell") -> None:
    for server, why in cell.servers_down().items():
        warn(f"server {server.rpartition('.')[2]} is down: {why}")


def briefly(store: str | None) -> "Settings":
    """Settings for one command. It prunes nothing: a service may keep this store for longer."""
    from toolcell.service import Settings

    return Settings(store=store, shared_store=True, retention=None, engines_ready=False)
