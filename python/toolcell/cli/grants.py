"""`toolcell token`."""

import os
from typing import Any

import click

from toolcell.cli.failures import Failure, checking
from toolcell.cli.options import DURATION, JSON_PAIR, LABEL, MODE, setting


@click.command()
@click.option("--subject", type=LABEL, default="cli", show_default=True, help="Who holds it.")
@click.option("--tenant", type=LABEL, help="Whose records and quotas it uses.")
@click.option("--policy", type=LABEL, help="A policy's name. Needed where several are served.")
@click.option("--mode", type=MODE, default="write", show_default=True, help="The most it may do.")
@click.option(
    "--scope",
    multiple=True,
    default=["execute"],
    show_default=True,
    help="execute, approve or audit. Repeat it, or use commas.",
)
@click.option("--ttl", type=DURATION, default="10m", show_default=True, help="How long it lasts.")
@click.option("--claim", "claims", type=JSON_PAIR, multiple=True, help="A claim to bind.")
@setting("--audience", default="toolcell", help="The service's audience.")
@setting("--issuer", help="The issuer, if the service asks for one.")
def token(
    scope: tuple[str, ...], claims: tuple[tuple[str, Any], ...], issuer: str | None, **fields: Any
) -> None:
    """Print a short-lived grant, signed with TOOLCELL_SECRET.

    \b
    toolcell token --subject agent --tenant acme --mode read
    toolcell token --subject lead --scope approve,audit --ttl 1h
    """
    if not (secret := os.environ.get("TOOLCELL_SECRET")):
        raise Failure("set TOOLCELL_SECRET to the service's secret")
    from toolcell.grants import issue

    scopes = " ".join(scope).replace(",", " ").split()
    extra = dict(claims) | ({"iss": issuer} if issuer else {})
    with checking():
        click.echo(issue(secret, scopes=scopes, claims=extra, **fields))
