"""One serving process, on a port or on standard input and output."""

import asyncio
import contextlib
import errno
import gc
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec import Struct

from toolcell.cli.failures import Failure, checking
from toolcell.cli.local import started
from toolcell.policy import Policy
from toolcell.service import Settings, Toolcell
from toolcell.tracing import export_if_configured

if TYPE_CHECKING:
    from toolcell.http import ServeOptions


class Plan(Struct, frozen=True):
    """All that a serving process is told."""

    path: Path
    policies: dict[str, Policy]
    settings: Settings
    listening: "ServeOptions"


@contextlib.contextmanager
def binding(options: "ServeOptions") -> Iterator[None]:
    """Say which address an OSError is about."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or str(error)
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            why = "it is in use; stop what holds it, or pass another --port"
        raise Failure(f"cannot listen on {options.host} port {options.port}: {why}") from None


def bound_socket(options: "ServeOptions") -> socket.socket:
    """A socket that holds the address, and takes no connections. Raises Failure."""
    with binding(options), contextlib.ExitStack() as on_error:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0])
        holder = on_error.enter_context(socket.socket(family, kind))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if options.reuse_port:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(address)
        on_error.pop_all()
        return holder


def check_address(options: "ServeOptions") -> None:
    """Fail now, and not after a minute spent on building the runtime."""
    bound_socket(options).close()


def announce(url: str) -> None:
    click.echo(f"Toolcell is listening on {url}")


@contextlib.asynccontextmanager
async def _reloading(
    path: Path, policies: dict[str, Policy], settings: Settings
) -> AsyncIterator[Toolcell]:
    """A started service that reloads on SIGHUP, also on one that came while it was starting."""
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, asked.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    async def reload_when_asked() -> None:
        # Each in its own task, so that one which waits for a slow server delays no other.
        async with asyncio.TaskGroup() as reloads:
            while await asked.wait():
                asked.clear()
                reloads.create_task(cell.reload())

    async with started(policies, settings, path) as cell:
        task = asyncio.create_task(reload_when_asked())
        try:
            yield cell
        finally:
            task.cancel()


async def on_port(plan: Plan, on_ready: Callable[[str], None], lifeline: int | None = None) -> None:
    """Serve until a signal, or until the other end of the pipe `lifeline` closes."""
    from toolcell.http import serve

    loop = asyncio.get_running_loop()
    is_up = False

    def on_lifeline_closed(pipe: int) -> None:
        loop.remove_reader(pipe)
        # A process manager may have signalled us as well, and a second signal cuts the drain short.
        if not is_up or "shutdown" not in cell.readiness():
            signal.raise_signal(signal.SIGTERM)

    with checking():
        export_if_configured()
    if lifeline is not None:
        loop.add_reader(lifeline, on_lifeline_closed, lifeline)
    async with _reloading(plan.path, plan.policies, plan.settings) as cell:
        is_up = True
        # What exists by now lasts, so later collections need not look through it.
        gc.freeze()
        try:
            with binding(plan.listening):
                await serve(cell, plan.listening, on_ready)
        finally:
            if lifeline is not None:
                loop.remove_reader(lifeline)


async def on_stdio(path: Path, policy: Policy, settings: Settings, session: str | None) -> None:
    """Serve one MCP client until it closes standard input, or until a signal."""
    from toolcell.mcp_server import serve_stdio

    with checking():
        export_if_configured()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    async with _reloading(path, {policy.name: policy}, settings) as cell:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        serving = asyncio.create_task(serve_stdio(cell, session=session))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
    if not serving.done():
        # The SDK reads standard input on a thread, which nothing but input can wake.
        os._exit(0)
    serving.result()
