"""`toolcell approve`, `deny`, `apply` and `cancel`."""

from collections.abc import Sequence

import click

from toolcell.cli import options
from toolcell.cli.desk import Desk, at_desk
from toolcell.cli.failures import Failure
from toolcell.cli.records import run_argument
from toolcell.cli.results import describe_call, exit_for, print_result
from toolcell.cli.terminal import count, print_json, tell
from toolcell.contract import Call, Decision, Pending
from toolcell.record import Record

_LONGEST_REASON = 1000

_which = options.together(
    click.option("--call", "calls", multiple=True, metavar="ID", help="Only this waiting call."),
    click.option("--reason", type=options.TEXT, help="Why. It is recorded."),
)
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def _waiting(record: Record, ids: Sequence[str]) -> list[Pending]:
    result = record.result
    waiting = {call.call_id: call for call in result.pending if call.reason == "approval"}
    if not waiting:
        state = result.error.kind if result.error else result.status
        raise Failure(f"the run is not waiting for an approval ({state})")
    if unknown := set(ids) - waiting.keys():
        raise Failure(f"call {min(unknown)} is not waiting; these are: {', '.join(waiting)}")
    return [call for id, call in waiting.items() if not ids or id in ids]


def _decisions(calls: Sequence[Pending], approved: bool, reason: str | None) -> list[Decision]:
    if len(reason or "") > _LONGEST_REASON:
        raise Failure(f"--reason is longer than {_LONGEST_REASON} characters")
    return [Decision(call.call_id, approved, reason) for call in calls]


def _confirm(record: Record, calls: Sequence[Call | Pending], yes: bool) -> None:
    who = f", started by {record.grant.subject}" if record.grant.subject else ""
    tell(f"Run {record.id} (policy {record.request.policy}{who}) would send:")
    click.echo("\n".join(map(describe_call, calls)), err=True)
    try:
        agreed = yes or click.confirm(f"Send {count(len(calls), 'call')}?", err=True)
    except click.Abort:
        click.echo(err=True)
        raise Failure("no answer, so nothing was sent; pass --yes to go on without one") from None
    if not agreed:
        raise Failure("not confirmed, so nothing was sent")


@click.command()
@run_argument
@at_desk
@_which
@_yes
@options.json_option
def approve(
    desk: Desk, run: str, calls: tuple[str, ...], reason: str | None, yes: bool, json_output: bool
) -> None:
    """Approve a paused run's calls, and let it go on.

    It shows each call's exact arguments, and asks first. The exit status is that of `run`.
    """
    record = desk.get(run)
    waiting = _waiting(record, calls)
    decisions = _decisions(waiting, True, reason)
    _confirm(record, waiting, yes)
    result = desk.resume(run, decisions)
    print_result(result, desk.flags, json_output=json_output)
    raise exit_for(result)


@click.command()
@run_argument
@at_desk
@_which
@options.json_option
def deny(
    desk: Desk, run: str, calls: tuple[str, ...], reason: str | None, json_output: bool
) -> None:
    """Refuse a paused run's calls, and let it go on.

    Each raises ToolDenied in the script, with the reason. To end the run, use `cancel`. The exit
    status is 0 once the refusal is recorded, or 3 if the run waits again.
    """
    result = desk.resume(run, _decisions(_waiting(desk.get(run), calls), False, reason))
    print_result(result, desk.flags, json_output=json_output)
    if result.status == "paused":
        raise exit_for(result)


@click.command()
@run_argument
@at_desk
@_yes
@options.json_option
def apply(desk: Desk, run: str, yes: bool, json_output: bool) -> None:
    """Run a dry run again, sending the writes that it planned.

    It shows them, and asks first. The script reads afresh, and any other write pauses it. The exit
    status is that of `run`.
    """
    record = desk.get(run)
    if record.applied_by is not None:
        raise Failure(f"the dry run was already applied, by {record.applied_by}")
    if not (planned := [call for call in record.result.calls if call.status == "planned"]):
        raise Failure("the run is not a dry run with planned writes")
    _confirm(record, planned, yes)
    result = desk.act(run, "apply")
    print_result(result, desk.flags, json_output=json_output)
    raise exit_for(result)


@click.command()
@run_argument
@at_desk
@options.json_option
def cancel(desk: Desk, run: str, json_output: bool) -> None:
    """End a running or paused run. Writes already sent stay made."""
    result = desk.act(run, "cancel")
    if json_output:
        print_json(result)
    elif result.status == "running":
        tell(f"Run {result.id} was told to stop, and has not ended yet.")
    else:
        tell(f"Run {result.id} has ended: {result.error.kind if result.error else result.status}.")
