"""`toolcell check`, `lock` and `tools`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolcell.cli import options
from toolcell.cli.failures import FAILED, Failure
from toolcell.cli.files import save
from toolcell.cli.terminal import count, one_line, plain, print_json

if TYPE_CHECKING:
    from toolcell.contract import Skill
    from toolcell.policy import Policy

_files = options.together(
    click.argument("paths", nargs=-1, type=options.PATH, metavar="FILE_OR_DIR..."),
    options.policy_option("The same as a FILE_OR_DIR."),
)


def _named(paths: tuple[Path, ...], policy: Path | None) -> list[Path]:
    extra = [policy] if policy and (options.typed("policy") or not paths) else []
    if not paths and not extra:
        raise click.UsageError("Name a policy file, or a folder of them.")
    return [*paths, *extra]


def _skills(policy: "Policy") -> "tuple[Skill, ...]":
    from toolcell.policy import PolicyError
    from toolcell.script import SkillError, load_skills

    try:
        return load_skills(policy.skills) if policy.skills else ()
    except SkillError as error:
        raise PolicyError(str(error)) from None


def _check_one(file: Path, strict: bool) -> bool:
    from toolcell.policy import PolicyError, load_policy
    from toolcell.policy.check import check as check_policy

    try:
        policy = load_policy(file, secrets=False)
        skills = _skills(policy)
    except PolicyError as error:
        click.secho(one_line(str(error)), fg="red")
        return False
    report = check_policy(policy)
    for failure in report.failures:
        click.secho(one_line(f"{file}: {failure}"), fg="red")
    for warning in report.warnings:
        click.secho(one_line(f"{file}: warning: {warning}"), fg="yellow")
    ok = report.ok and not (strict and report.warnings)
    tests = f"{report.passed} of {count(len(policy.tests), 'test')} passed"
    loaded = f", {count(len(skills), 'skill')}" if skills else ""
    click.echo(one_line(f"{file}: {'ok' if ok else 'FAILED'}, {tests}{loaded}"))
    return ok


@click.command()
@_files
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
def check(paths: tuple[Path, ...], policy: Path | None, strict: bool) -> None:
    """Validate policies and their skills, and run their tests.

    It needs no server and no secret. The exit status is 1 if any policy fails.
    """
    from toolcell.policy import policy_files

    files = [file for path in _named(paths, policy) for file in policy_files(path)]
    verdicts = [_check_one(file, strict) for file in files]
    if not all(verdicts):
        raise click.exceptions.Exit(FAILED)


def _lock_one(file: Path, write: bool) -> bool:
    """Whether the lock file was up to date."""
    from toolcell.cli.listings import list_tools
    from toolcell.policy import PolicyError, load_policy
    from toolcell.policy.lock import lock as pin
    from toolcell.policy.lock import lock_path

    try:
        policy = load_policy(file)
    except PolicyError:
        if not write:
            raise
        # Locking again is the cure for a damaged lock file.
        policy = load_policy(file, lock=False)
    locked, path = pin(policy, list_tools(policy)), lock_path(file)
    for change in ("added", "changed", "removed"):
        for tool in getattr(locked, change):
            click.echo(one_line(f"  {change:8}{tool}"))
    current = policy.pins is not None and not locked.differs
    if write and not current:
        save(path, locked.text)
    state = "up to date" if current else "written" if write else "out of date"
    click.echo(one_line(f"{path}: {state}, {count(sum(map(len, locked.pins.values())), 'tool')}"))
    return current


@click.command()
@_files
@click.option("--check", "only_check", is_flag=True, help="Write nothing; exit 1 on a difference.")
def lock(paths: tuple[Path, ...], policy: Path | None, only_check: bool) -> None:
    """Pin each allowed tool's definition in a lock file.

    It connects to the policy's servers. From then on, a tool that is new or has changed is
    withheld until you lock again.
    """
    from toolcell.policy import policy_files

    files = [file for path in _named(paths, policy) for file in policy_files(path)]
    current = [_lock_one(file, write=not only_check) for file in files]
    if only_check and not all(current):
        raise click.exceptions.Exit(FAILED)


@click.command()
@_files
@click.option("--query", "-q", type=options.TEXT, help="Show the best matches for these words.")
@click.option("--limit", type=options.POSITIVE, default=8, help="How many matches.")
@click.option("--pyi", is_flag=True, help="Print type stubs, for an editor or a type checker.")
@click.option("--read-only", is_flag=True, help="Leave out the writes, as mode `read` does.")
@options.json_option
def tools(
    paths: tuple[Path, ...],
    policy: Path | None,
    query: str | None,
    limit: int,
    pyi: bool,
    read_only: bool,
    json_output: bool,
) -> None:
    """Show the Python API that a policy gives to scripts.

    The exit status is 1 if a server is down, since its tools are then missing.

    \b
    toolcell tools refunds.toml --query "refund an order"
    toolcell tools refunds.toml --pyi > tools.pyi
    """
    if pyi and (query or json_output):
        raise click.UsageError("--pyi cannot be used with --query or --json.")
    path, *others = _named(paths, policy)
    if others:
        raise Failure("name one policy")

    from toolcell.catalog import Catalog
    from toolcell.cli.listings import list_tools
    from toolcell.cli.local import one_policy

    chosen = one_policy(path)
    skills, listings = _skills(chosen), list_tools(chosen)
    catalog = Catalog(chosen, listings, skills, read_only=read_only)
    if json_output:
        print_json(catalog.entries(query)[: limit if query else None])
    elif pyi:
        click.echo(plain(catalog.stubs()).encode(), nl=False)
    else:
        text = catalog.search(query, limit) if query else catalog.reference(sys.maxsize)
        click.echo(plain(text.rstrip("\n")))
    if chosen.servers.keys() - listings.keys():
        raise click.exceptions.Exit(FAILED)
