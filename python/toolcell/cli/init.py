"""`toolcell init`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell.cli import options
from toolcell.cli.failures import FAILED, Failure
from toolcell.cli.files import save
from toolcell.cli.terminal import count, plain, tell, warn

if TYPE_CHECKING:
    from toolcell.policy.outline import Outline


def _outline(
    source: str | None, command: str | None, name: str | None, headers: dict[str, str], folder: Path
) -> "Outline":
    from toolcell.policy.draft import Outline, read_mcp_config

    is_url = source is not None and "://" in source
    if (source is None) == (command is None):
        raise click.UsageError("Give either a SOURCE (a URL or a JSON file) or --command.")
    if headers and not is_url:
        raise click.UsageError("--header goes with a URL.")
    if source is not None and not is_url:
        if name:
            raise click.UsageError("--name goes with a URL or --command.")
        return read_mcp_config(source, folder=folder)
    outline = Outline(folder)
    if source is not None:
        outline.add_url(source, name=name, headers=headers)
        return outline
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise Failure(f"--command: {error}") from None
    if not words:
        raise Failure("--command is empty")
    outline.add_command(words, name=name)
    return outline


@click.command()
@click.argument("source", required=False)
@click.option("--command", type=options.TEXT, help="The command line of a server on stdio.")
@click.option("--name", type=options.LABEL, help="What scripts call the server.")
@click.option("--header", "headers", type=options.PAIR, multiple=True, help="Sent to the URL.")
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    default="policy.toml",
    show_default=True,
    help="Where to write it; - is standard output.",
)
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--offline", is_flag=True, help="Start and contact no server; list no tools.")
def init(
    source: str | None,
    command: str | None,
    name: str | None,
    headers: tuple[tuple[str, str], ...],
    output: Path,
    force: bool,
    offline: bool,
) -> None:
    """Draft a policy from a server, or from a client's mcpServers file.

    SOURCE is a server's URL or a JSON file. The servers are asked for their tools, which runs the
    file's commands. Credentials become ${VARIABLES}. The exit status is 1 if the draft was written
    but some server could not be listed.

    \b
    toolcell init http://127.0.0.1:9001/mcp --name orders
    toolcell init .mcp.json -o support.toml
    toolcell init --command "python -m toolcell.demo.orders" --name orders
    """
    printing = str(output) == "-"
    if not printing and not force and os.path.lexists(output):
        raise Failure(f"{output} exists; pass --force to replace it, or --output for another name")
    if not output.parent.is_dir():
        raise Failure(f"there is no folder {output.parent}")
    outline = _outline(source, command, name, dict(headers), output.parent)

    from toolcell.cli.listings import list_tools
    from toolcell.policy.draft import draft

    for note in outline.notes:
        tell(f"Note: {note}")
    for server, variables in outline.unset().items():
        warn(f"server {server} cannot be listed without {', '.join(variables)}")
    listings = {} if offline else list_tools(outline.policy())
    text = draft(outline, listings)
    if printing:
        click.echo(plain(text).encode(), nl=False)
    else:
        save(output, text)
        tools = count(sum(map(len, listings.values())), "tool")
        tell(f"Wrote {output}: {count(len(outline.servers), 'server')}, {tools}.")
    for variable, key in sorted(outline.variables.items()):
        tell(f"Set {variable}, for {key}.")
    if not printing:
        tell(f"Review its read and write lists, then: toolcell check {shlex.quote(str(output))}")
    if not offline and outline.servers.keys() - listings.keys():
        raise click.exceptions.Exit(FAILED)
