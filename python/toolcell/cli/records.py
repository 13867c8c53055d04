"""`toolcell runs`, `show` and `replay`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import click

from toolcell.cli import options
from toolcell.cli.desk import Desk, at_desk
from toolcell.cli.failures import FAILED
from toolcell.cli.results import (
    describe_error,
    describe_usage,
    output_of,
    print_next_steps,
    print_result,
)
from toolcell.cli.terminal import as_json, indented, one_line, print_json, table, tell
from toolcell.record import Filter, Record, Summary

run_argument = click.argument("run", type=options.LABEL)

_COLUMNS = ("RUN", "STARTED", "STATUS", "POLICY", "MODE", "SUBJECT", "CALLS", "WRITES", "MS")


def _when(moment: datetime | None) -> str | None:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" if moment else None


def _row(run: Summary) -> tuple[object, ...]:
    status = f"error:{run.error_kind}" if run.error_kind else run.status
    used = (run.tool_calls, run.writes, round(run.wall_ms))
    return (run.id, _when(run.created_at), status, run.policy, run.mode, run.subject, *used)


@click.command()
@at_desk
@click.option("--status", type=click.Choice(["ok", "error", "paused", "running"]), help="Only so.")
@click.option("--policy-name", type=options.LABEL, help="Only runs under this policy.")
@click.option("--subject", type=options.LABEL, help="Only this user's runs.")
@click.option("--session", type=options.LABEL, help="Only this conversation's runs.")
@click.option("--mode", type=options.MODE, help="Only runs in this mode.")
@click.option("--wrote/--no-wrote", default=None, help="Only runs that sent a write, or none.")
@click.option("--since", type=options.MOMENT, help="From this time, as in 2026-01-31T09:00:00Z.")
@click.option("--until", type=options.MOMENT, help="Up to this time.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, help="Runs on a page.")
@click.option("--cursor", type=options.LABEL, help="Go on from an earlier page.")
@options.json_option
def runs(desk: Desk, policy_name: str | None, json_output: bool, **wanted: Any) -> None:
    """List runs, newest first.

    \b
    toolcell runs --status paused
    toolcell runs --wrote --url http://127.0.0.1:8080
    """
    listing = desk.find(Filter(policy=policy_name, **wanted))
    if json_output:
        print_json(listing)
    elif not listing.executions:
        tell("No runs.")
    else:
        click.echo(table([_COLUMNS, *map(_row, listing.executions)]))
        if listing.next_cursor:
            tell(f"There are more: add --cursor {listing.next_cursor}")


def _facts(record: Record) -> str:
    request, sandbox = record.request, record.sandbox
    facts = {
        "Run": record.id,
        "Status": record.result.status,
        "Started": _when(record.created_at),
        "Ended": _when(record.ended_at),
        "Policy": f"{request.policy} ({record.policy_digest})",
        "Mode": request.mode,
        "Skill": request.skill,
        "Tenant": record.grant.tenant,
        "Subject": record.grant.subject,
        "Session": request.session,
        "Sandbox": sandbox and f"{sandbox.version}, build {sandbox.build}",
        "Seed": request.seed,
        "Clock": _when(request.now),
        "Used": describe_usage(record.result.usage),
        "Applies": record.applies,
        "Applied by": record.applied_by,
    }
    return table([fact for fact in facts.items() if fact[1] is not None])


def _sections(record: Record) -> Iterator[tuple[str, str]]:
    result = record.result
    calls = [
        (c.call_id, f"{c.server}.{c.tool}", c.access, c.status, as_json(c.arguments, indent=0))
        for c in result.calls
    ]
    yield "Script", record.request.code or ""
    yield "Inputs", as_json(record.request.inputs) if record.request.inputs else ""
    yield "Calls", table(calls)
    yield "Refusals", table([(c.call_id, c.reason) for c in result.calls if c.reason])
    yield (
        "Approvals",
        table([(a.call_id, a.state, a.decided_by, a.reason) for a in record.approvals]),
    )
    yield (
        "Writes sent",
        table(
            [(w.call_id, f"{w.server}.{w.tool}", w.status, _when(w.sent_at)) for w in record.writes]
        ),
    )
    yield "Output", output_of(result)
    yield "Standard error", result.stderr
    yield "Error", describe_error(result.error) if result.error else ""
    yield "Warnings", "\n".join(one_line(notice.message) for notice in result.warnings)


@click.command()
@run_argument
@at_desk
@options.json_option
def show(desk: Desk, run: str, json_output: bool) -> None:
    """Show a run's script, calls, approvals and output."""
    record = desk.get(run)
    if json_output:
        print_json(record)
        return
    click.echo(_facts(record))
    for heading, body in _sections(record):
        if body:
            click.echo(f"\n{click.style(heading, bold=True)}\n{indented(body)}")
    if record.applied_by is None:
        print_next_steps(record.result, desk.flags)


@click.command()
@run_argument
@at_desk
@options.json_option
def replay(desk: Desk, run: str, json_output: bool) -> None:
    """Run a record again, calling no tool.

    The run's policy must have had record = "full". The exit status is 0 if the outcome is the
    recorded one, and 1 if it differs.
    """
    result = desk.act(run, "replay")
    print_result(result, None, json_output=json_output)
    diverged = result.error is not None and result.error.kind == "diverged"
    if diverged or any(notice.kind == "replay_differs" for notice in result.warnings):
        raise click.exceptions.Exit(FAILED)
    tell("The outcome is the recorded one. No tool was called.")
