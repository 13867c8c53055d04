"""Ask a model the questions, and report how often and how fast it is right."""

import argparse
import asyncio
import contextlib
import itertools
import os
import sys
import tempfile
from pathlib import Path

import msgspec
import openai

from bench.model import report
from bench.model.questions import questions
from bench.model.servers import SERVERS, make_repository
from bench.model.trials import ARMS, Setup, Trial
from bench.speed.processes import OUT


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model-url", help="an OpenAI-compatible server; by default, SmolLM2-1.7B on llama.cpp")
    add("--model", help="the model's name; by default, the server's first")
    add("--fenced-code", action="store_true", help="the server has no tool parser")
    add("--half", choices=["held-out", "tune", "all"], default="held-out")
    add("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    add("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    add("--max-turns", type=int, default=4)
    add("--max-tokens", type=int, default=300, help="for one reply; raise it if the model reasons")
    add("--python", default=sys.executable, help="the Python whose Toolcell is measured")
    add("--out", type=Path, default=OUT / "model", help="the folder for the results")
    return parser.parse_args()


async def _trials(setup: Setup, options: argparse.Namespace) -> list[Trial]:
    asked = [each for each in questions(options.half) if each.server in options.servers]
    trials = []
    with (options.out / "trials.jsonl").open("wb", buffering=0) as log:
        for _, group in itertools.groupby(asked, key=lambda question: question.server):
            about_one_server = list(group)
            for arm in options.arms:
                async for trial in ARMS[arm](setup, about_one_server):
                    trials.append(trial)
                    log.write(msgspec.json.encode(trial) + b"\n")
                    mark = "right" if trial.right else "wrong"
                    print(f"{arm} {mark} {trial.seconds:.0f}s {trial.question}", file=sys.stderr)
    return trials


def main() -> None:
    options = _options()
    options.out.mkdir(parents=True, exist_ok=True)
    key = os.environ.get("TOOLCELL_MODEL_KEY") or "none"
    with contextlib.ExitStack() as stack:
        if not (url := options.model_url):
            from bench.model import llama

            url = stack.enter_context(llama.serving(OUT / "llama"))
        with openai.OpenAI(base_url=url, api_key=key) as client:
            model = options.model or client.models.list().data[0].id
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        make_repository(folder)
        fenced = options.fenced_code or not options.model_url
        setup = Setup(
            url, model, key, fenced, options.max_turns, options.max_tokens, options.python, folder
        )
        trials = asyncio.run(_trials(setup, options))
    heading = f"{model}, {options.half} questions"
    report.draw(trials, heading, options.out / "model.png")
    print(f"{heading}\n\n{report.table(trials)}\n\nTranscripts and the plot are in {options.out}")


if __name__ == "__main__":
    main()
