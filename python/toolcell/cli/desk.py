"""Where the record commands do their work: at a running service, or on the store itself."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import click

from toolcell.cli import options
from toolcell.cli.results import local_flags
from toolcell.contract import Decision, Result
from toolcell.record import Filter, Listing, Record

Action = Literal["apply", "cancel", "replay"]


class Desk(Protocol):
    """Methods raise Failure or Refused. `flags` lead another command to the same place."""

    flags: Sequence[str]

    def find(self, wanted: Filter) -> Listing: ...
    def get(self, run: str) -> Record: ...
    def resume(self, run: str, decisions: Sequence[Decision]) -> Result: ...
    def act(self, run: str, action: Action) -> Result: ...


def _choose(url: str | None, policy: Path | None, store: str | None, tenant: str | None) -> Desk:
    direct = any(map(options.typed, ("policy", "store", "tenant")))
    if direct and options.typed("url"):
        raise click.UsageError("--url cannot be used with --policy, --store or --tenant.")
    if url and not direct:
        from toolcell.cli.service_desk import ServiceDesk

        flags = ["--url", url] if options.typed("url") else []
        return ServiceDesk(url, os.environ.get("TOOLCELL_TOKEN"), flags)
    from toolcell.cli.store_desk import StoreDesk

    return StoreDesk(policy, store, tenant, local_flags(policy, store, tenant))


def at_desk(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that say where the records are, and pass a Desk in their place."""

    @options.setting(
        "--url", metavar="URL", help="A running service. Its grant is read from TOOLCELL_TOKEN."
    )
    @options.policy_option("With no service: the run's policy, needed to let it go on.")
    @options.store_option
    @click.option("--tenant", type=options.LABEL, help="With no service: whose records.")
    @functools.wraps(command)
    def placed(
        url: str | None, policy: Path | None, store: str | None, tenant: str | None, **rest: Any
    ) -> None:
        command(_choose(url, policy, store, tenant), **rest)

    return placed
