"""`toolcell run`, `demo` and `build`."""

from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from toolcell.cli import options
from toolcell.cli.failures import FAILED
from toolcell.cli.options import read_object, read_text
from toolcell.cli.results import describe_usage, exit_for, local_flags, print_result
from toolcell.cli.terminal import one_line, print_note
from toolcell.contract import MAX_INPUTS, MAX_SCRIPT, OWNER, Mode, Request, Result


@click.command()
@click.argument("script", required=False)
@options.policy_option("The policy file. With none, the script has no tools.")
@click.option("--skill", type=options.LABEL, help="Run one of the policy's skills, not a script.")
@click.option(
    "--input",
    "-i",
    "pairs",
    type=options.JSON_PAIR,
    multiple=True,
    help="Set inputs[NAME]. VALUE is JSON where it parses as JSON, and otherwise text.",
)
@click.option("--inputs", metavar="FILE", help="A JSON object of inputs. --input wins over it.")
@click.option("--engine", type=click.Choice(["wasm", "monty"]), help="Default: the policy's.")
@click.option("--mode", type=options.MODE, help="`read` refuses every write.  [default: write]")
@click.option("--dry-run", is_flag=True, help="List the writes and send none: --mode dry_run.")
@click.option(
    "--limit",
    "limits",
    type=options.PAIR,
    multiple=True,
    help="Lower a limit, as in timeout=5s or memory=64MiB.",
)
@click.option("--output-schema", metavar="FILE", help="A JSON Schema that the result must match.")
@click.option("--seed", type=click.IntRange(-(2**63), 2**63 - 1), metavar="N", help="Fix `random`.")
@click.option("--now", type=options.TIMESTAMP, help="Fix the clock, as in 2026-01-31T09:00:00Z.")
@options.session_option
@options.caller_options
@click.option(
    "--idempotency-key", type=options.LABEL, help="A repeat with this key gets the first outcome."
)
@options.store_option
@click.option("--verbose", "-v", is_flag=True, help="Also print the run's id and what it used.")
@options.json_option
def run(
    script: str | None,
    policy: Path | None,
    pairs: tuple[tuple[str, Any], ...],
    inputs: str | None,
    mode: Mode | None,
    dry_run: bool,
    limits: tuple[tuple[str, str], ...],
    output_schema: str | None,
    tenant: str | None,
    subject: str | None,
    claims: tuple[tuple[str, Any], ...],
    idempotency_key: str | None,
    store: str | None,
    verbose: bool,
    json_output: bool,
    **fields: Any,
) -> None:
    """Run one script, and print its output and result.

    SCRIPT is a Python file, or - for standard input. The exit status is 0 if the run was ok, 1 if
    it failed, 2 if it could not start, and 3 if it waits for an approval.

    \b
    echo 'print(6 * 7)' | toolcell run -
    toolcell run overdue.py --policy finance.toml --input days=30
    toolcell run refund.py --policy refunds.toml --dry-run
    """
    if (script is None) == (fields["skill"] is None):
        raise click.UsageError("Give either a SCRIPT (- for standard input) or --skill.")
    if dry_run and mode not in (None, "dry_run"):
        raise click.UsageError(f"--dry-run cannot be used with --mode {mode}.")
    if [script, inputs, output_schema].count("-") > 1:
        raise click.UsageError("Only one file can be standard input.")
    request = Request(
        code=None if script is None else read_text(script, MAX_SCRIPT),
        inputs=({} if inputs is None else read_object(inputs, MAX_INPUTS)) | dict(pairs),
        mode="dry_run" if dry_run else mode,
        limits=dict(limits),
        output_schema=None if output_schema is None else read_object(output_schema, MAX_SCRIPT),
        **fields,
    )
    grant = replace(OWNER, tenant=tenant, subject=subject, claims=dict(claims))

    from toolcell.cli import local

    chosen = local.one_policy(policy)

    async def execute() -> Result:
        async with local.command_service(chosen, store) as cell:
            return await cell.execute(request, grant=grant, idempotency_key=idempotency_key)

    result = local.run_quietly(execute())
    print_result(result, local_flags(policy, store, tenant), json_output=json_output)
    if verbose:
        print_note(f"Run {result.id}: {describe_usage(result.usage)}")
    raise exit_for(result)


@click.command()
@click.option("--engine", type=click.Choice(["wasm", "monty"]), default="wasm", help="The sandbox.")
def demo(engine: str) -> None:
    """Take a tour on bundled tools, with no set-up.

    It starts an orders server and a service on loopback, with a store that is thrown away. The
    exit status is 1 if any step does not turn out as shown.
    """
    from toolcell.cli import local
    from toolcell.demo.tour import DemoError, tour

    try:
        local.run_quietly(tour(engine))
    except DemoError as error:
        print_note(f"The demo failed: {error}", colour="red")
        raise click.exceptions.Exit(FAILED) from None


@click.command()
def build() -> None:
    """Build and cache the Wasm runtime ahead of its first use.

    This takes about a minute, and does nothing if the cache is good. TOOLCELL_CACHE moves the
    cache.
    """
    from toolcell.engines.wasm.cache import cache_folder, load_runtime
    from toolcell.engines.wasm.settings import new_engine

    _, digest = load_runtime(new_engine())
    click.echo(one_line(f"The Wasm runtime (build {digest}) is ready in {cache_folder()}"))
