"""`python -m tests.fuzz`: run the fuzzers one after another, and print what each did."""

import math
import time

import click

from tests.fuzz.campaign import Campaign, conduct
from tests.fuzz.fuzzers import FUZZERS

_ROW = "{:<20}{:>10}{:>10}{:>10}{:>9}  {}"


def _row(name, counts, seconds, verdict):
    click.echo(_ROW.format(name, *(f"{n:,}" for n in counts), f"{seconds:.0f}", verdict))


@click.command()
@click.option("--seconds", type=click.IntRange(1), help="Fuzz for this long in all.")
@click.option("--cases", type=click.IntRange(1), help="Generate this many cases in all.")
@click.option("--seed", type=click.IntRange(1, 2**31 - 1), default=1, show_default=True)
@click.option("--only", type=click.Choice(list(FUZZERS)), multiple=True, help="Repeatable.")
@click.option("--outcomes", is_flag=True, help="Also count the cases by how they ended.")
def main(seconds, cases, seed, only, outcomes):
    """With neither --seconds nor --cases, this is the pass that CI runs."""
    if seconds and cases:
        raise click.UsageError("Give --seconds or --cases, not both.")
    chosen = {name: FUZZERS[name] for name in only or FUZZERS}
    all_cases = sum(fuzzer.cases for fuzzer in chosen.values())
    all_time = sum(fuzzer.time for fuzzer in chosen.values())
    click.echo(f"Seed {seed}")
    click.echo(_ROW.format("fuzzer", "cases", "wasm", "monty", "seconds", "").rstrip())
    rows, failed, start = [], [], time.monotonic()
    for name, fuzzer in chosen.items():
        campaign, began = Campaign(name=name, seed=seed), time.monotonic()
        if seconds:
            campaign.seconds = seconds * fuzzer.time / all_time
        else:
            campaign.cases = math.ceil(fuzzer.cases * (cases or all_cases) / all_cases)
        ended, clean, output = conduct(campaign)
        rows.append((ended.generated, ended.executions["wasm"], ended.executions["monty"]))
        _row(name, rows[-1], time.monotonic() - began, "clean" if clean else "FAILED")
        if outcomes and ended.seen:
            click.echo("    " + ", ".join(f"{k} {n:,}" for k, n in sorted(ended.seen.items())))
        if not clean:
            failed.append(name)
            again = f"--only {name} --seed {seed} --cases {max(ended.generated, fuzzer.cases)}"
            click.echo(f"{output}\nTo repeat it: python -m tests.fuzz {again}\n")
    verdict = f"FAILED: {', '.join(failed)}" if failed else "clean"
    _row("total", map(sum, zip(*rows, strict=True)), time.monotonic() - start, verdict)
    raise SystemExit(bool(failed))


main(prog_name="python -m tests.fuzz")
