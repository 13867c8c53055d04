"""Count the context of three jobs, with direct tool calls and through the bridge.

The conversations are scripted: they show what each way costs, and not what a model would do.
Exits with 1 if the first job misses its target.
"""

import argparse
import asyncio
import functools
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from bench.context import jobs
from bench.context.conversations import CODE, play
from bench.context.counting import Count, measure
from bench.tau2.data import BenchError
from bench.tau2.options import ENGINES, OUT

TARGET = 0.99

_HEAD = """\
| Job | Way | Turns | Definitions | Peak context | Input, all turns | Output | Change in peak \
| Change in input |
|---|---|---|---|---|---|---|---|---|"""


def _counter(name: str) -> Count:
    try:
        tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # The hub's client and the parser share no narrower class.
        raise BenchError(f"cannot load the tokenizer {name}: {error}") from None
    tokenizer.truncation = None
    encoder = tokenizer.compile()
    return functools.cache(lambda text: len(encoder.encode(text, add_special_tokens=False).ids))


async def _run(tokenizer: str, engine: str, out: Path) -> int:
    count = _counter(tokenizer)
    out.mkdir(parents=True, exist_ok=True)
    lines, savings = [], []

    def show(line: str) -> None:
        lines.append(line)
        print(line, flush=True)

    show(f"Scripted conversations on {engine}, in tokens of {tokenizer}.\n\n{_HEAD}")
    for make in (jobs.overdue_orders, jobs.one_product, jobs.one_call):
        job = make()
        played = await play(job, engine)
        (out / f"{make.__name__}.json").write_bytes(msgspec.json.encode(played))
        sizes = {conversation.way: measure(conversation, count) for conversation in played}
        *_, leanest, code = sizes.values()
        changes = code.peak / leanest.peak - 1, code.read / leanest.read - 1
        savings.append(-max(changes))
        for way, size in sizes.items():
            cells = [f"{figure:,}" for figure in msgspec.structs.astuple(size)]
            cells += [f"{change:+.1%}" if way == CODE else "" for change in changes]
            show(f"| {job.title} | {way} | {' | '.join(cells)} |")
    met = savings[0] >= TARGET
    show("\nChanges are against the row above, the leanest direct call.")
    show(f"Target for the first job, {TARGET:.0%} less: {'met' if met else 'MISSED'}.")
    (out / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return int(not met)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.context", description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", choices=ENGINES, default="wasm")
    parser.add_argument("--out", type=Path, default=OUT / "context", metavar="DIR")
    options = parser.parse_args()
    try:
        return asyncio.run(_run(options.tokenizer, options.engine, options.out))
    except (BenchError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    raise SystemExit(main())
