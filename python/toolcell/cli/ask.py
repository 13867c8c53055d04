"""`toolcell ask`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolcell.cli import options
from toolcell.cli.failures import FAILED, PAUSED, CommandError, checking_settings
from toolcell.cli.options import bridge_options, model_options, read_text
from toolcell.cli.results import (
    describe_error,
    describe_usage,
    local_flags,
    output_of,
    print_next_steps,
)
from toolcell.cli.terminal import escape_controls, indented, print_json, print_note, table, warn
from toolcell.contract import MAX_INPUTS, OWNER, Grant, Result

if TYPE_CHECKING:
    from toolcell.bridge import Accounting, Answer, Bridge, Step


class _StepPrinter:
    """What the model says goes to standard output, and its scripts to standard error."""

    def __init__(self) -> None:
        self.results: dict[str, Result] = {}
        self._mid_line = False

    def end_line(self) -> None:
        if self._mid_line:
            click.echo()
        self._mid_line = False

    def show(self, step: "Step") -> None:
        from toolcell.bridge import ModelText, RunResult, ScriptStarted

        if isinstance(step, ModelText):
            if step.text and step.field in ("content", "refusal"):
                click.echo(escape_controls(step.text), nl=False)
                self._mid_line = not step.text.endswith("\n")
            return
        self.end_line()
        if isinstance(step, ScriptStarted):
            print_note("Script", colour="cyan")
            click.echo(indented(step.code), err=True)
        elif isinstance(step, RunResult):
            result = self.results[step.result.id] = step.result
            print_note(f"Run {result.status}: {describe_usage(result.usage)}", colour="cyan")
            error = describe_error(result.error) if result.error else ""
            click.echo(indented(output_of(result) + error) + "\n", err=True)


def _cost_table(cost: "Accounting") -> str:
    times = {
        "Model time": cost.model_ms,
        "Sandbox time": cost.sandbox_ms,
        "Tool time": cost.tool_ms,
        "Total time": cost.wall_ms,
    }
    return table(
        [
            ("Input tokens", f"{cost.input_tokens:,}"),
            ("Output tokens", f"{cost.output_tokens:,}"),
            ("Peak context", f"{cost.peak_context:,}"),
            ("Turns", cost.turns),
            ("Retries", cost.retries),
            ("Tool calls", f"{cost.tool_calls:,}"),
            *((name, f"{ms:,.0f} ms") for name, ms in times.items()),
            ("Runs", " ".join(cost.runs) or None),
        ]
    )


async def _only_model(bridge: "Bridge") -> str:
    names = [str(model["id"]) for model in await bridge.models()]
    if len(names) != 1:
        raise CommandError(f"pass --model; the server has {', '.join(names[:10]) or 'none listed'}")
    return names[0]


@click.command()
@click.argument("question", type=options.TEXT)
@options.policy_option("The policy file. With none, the model's scripts have no tools.")
@options.setting("--model", help="The model's name. Default: the server's only one.")
@model_options
@click.option("--system", type=options.TEXT, help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 2), help="Passed to the model.")
@click.option("--mode", type=options.MODE, default="write", help="The most that scripts may do.")
@options.session_option
@options.store_option
@options.json_option
def ask(question: str, policy: Path | None, json_output: bool, **given: Any) -> None:
    """Let a model answer a question, using scripts.

    Each script and its output is shown as it happens, and then the tokens and time used. QUESTION
    may be - for standard input. The exit status is 1 if the answer was cut short, and 3 if a run
    waits for an approval.

    \b
    toolcell ask "Which orders are overdue?" -p finance.toml \\
        --model-url http://127.0.0.1:8000/v1
    """
    with checking_settings():
        if (settings := bridge_options(given)) is None:
            raise click.UsageError("Give --model-url, or set TOOLCELL_MODEL_URL.")
    texts = {"system": given["system"], "user": question}
    if question == "-":
        texts["user"] = read_text("-", MAX_INPUTS)
    if not texts["user"].strip():
        raise click.UsageError("The question is empty.")
    chat: dict[str, Any] = {
        "messages": [{"role": role, "content": text} for role, text in texts.items() if text],
        "stream": not json_output,
    }
    if given["temperature"] is not None:
        chat["temperature"] = given["temperature"]

    from toolcell.bridge import Answer, Bridge, ChatError
    from toolcell.cli import local

    chosen, printer = local.one_policy(policy), _StepPrinter()

    async def converse() -> "Answer":
        async with (
            local.command_service(chosen, given["store"]) as cell,
            Bridge(cell, settings) as bridge,
        ):
            chat["model"] = given["model"] or await _only_model(bridge)
            grant = Grant(scopes=OWNER.scopes, mode=given["mode"])
            steps = bridge.converse(chat, grant=grant, session=given["session"])
            async with contextlib.aclosing(steps):
                async for step in steps:
                    if not json_output:
                        printer.show(step)
            assert isinstance(step, Answer)
            return step

    try:
        answer = local.run_quietly(converse())
    except ChatError as error:
        printer.end_line()
        raise CommandError(error) from None
    cost = answer.accounting
    if json_output:
        print_json(answer)
    else:
        click.secho("\n" + _cost_table(cost), err=True, dim=True)
        for notice in cost.warnings:
            warn(notice.message)
        for result in printer.results.values():
            print_next_steps(result, local_flags(policy, given["store"]))
    if cost.pending or answer.finish_reason != "stop":
        raise click.exceptions.Exit(PAUSED if cost.pending else FAILED)
