"""`toolcell demo`."""

import click

from toolcell.cli.failures import FAILED
from toolcell.cli.terminal import tell


@click.command()
@click.option("--engine", type=click.Choice(["wasm", "monty"]), default="wasm", help="The sandbox.")
def demo(engine: str) -> None:
    """Take a tour on bundled tools, with no set-up.

    It starts an orders server and a service on loopback, with a store that is thrown away. The
    exit status is 1 if any step does not turn out as shown.
    """
    from toolcell.cli import local
    from toolcell.demo.tour import Surprise, tour

    local.log_little()
    try:
        local.complete(tour(engine))
    except Surprise as surprise:
        tell(f"The demo failed: {surprise}", colour="red")
        raise click.exceptions.Exit(FAILED) from None
