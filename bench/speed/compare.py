"""`python -m bench.speed.compare CHECKOUT`: this tree against another, such as the last release.

Each tree runs embedded in a process of its own, and they take turns.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from bench.speed import jobs, processes, report
from bench.speed.measure import Sampler, check, interleave, versus

# It uses only the public API, which every release has.
_SERVE = """
import asyncio, json, sys, tempfile, time
from toolcell import Request, Settings, Toolcell, parse_policy

async def main(folder):
    settings = Settings(store=f"sqlite:///{folder}/runs.db")
    async with Toolcell(parse_policy(sys.argv[1]), settings) as cell:
        while line := await asyncio.to_thread(input):
            code, engine, gap, count = json.loads(line)
            taken = []
            for _ in range(count):
                await asyncio.sleep(gap)
                began = time.perf_counter()
                run = await cell.execute(Request(code=code, engine=engine))
                taken.append([time.perf_counter() - began, run.stdout or run.result])
            print(json.dumps(taken), flush=True)

with tempfile.TemporaryDirectory() as folder:
    asyncio.run(main(folder))
"""


def _sampler(process: asyncio.subprocess.Process, answer: object, *job: object) -> Sampler:
    async def sample(count: int) -> list[float]:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps([*job, count]).encode() + b"\n")
        taken = json.loads(await process.stdout.readline())
        check({given for _, given in taken}, {answer})
        return [seconds for seconds, _ in taken]

    return sample


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    total = jobs.overdue(jobs.open_orders())
    cases = {
        "Trivial, 10 ms apart": ("print(1)", "1\n", 0.01, 50),
        "Trivial, back to back": ("print(1)", "1\n", 0, 200),
        "50,000 rows in one call": (jobs.OURS["one call"], total, 0, 3),
        "50,000 rows in 50 pages": (jobs.OURS["50 pages"], total, 0, 2),
    }
    print(f"{report.hardware()}\n\n{report.HEADER}")
    with processes.listening([*processes.ORDERS, "--transport", "http"]) as (url, _):
        trees = {
            name: await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _SERVE, processes.reading("orders", url)),
                env=os.environ | {"PYTHONPATH": str(tree.absolute() / "python")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for name, tree in (("ours", processes.HERE.parents[1]), ("other", options.checkout))
        }
        for engine in ("wasm", "monty"):
            for work, (code, answer, gap, each) in cases.items():
                both = {n: _sampler(tree, answer, code, engine, gap) for n, tree in trees.items()}
                took = await interleave(both, options.rounds, each)
                row = versus(f"{work}, {engine}", took["ours"], "the other", took["other"])
                print(report.line(row), flush=True)
        for tree in trees.values():
            await tree.communicate(b"\n")


asyncio.run(main())
