import asyncio
import subprocess

from tests.bridge.model_double import ModelDouble, Reply, script
from tests.cli.processes import TOOLCELL


async def test_ask_shows_the_steps_and_then_the_figures(cli):
    async with ModelDouble() as model:
        model.plan(
            Reply(calls=[script("print(6 * 7)")], tokens=(1000, 10)),
            Reply("It is \x1b[2J42.", tokens=(1200, 5)),
        )
        command = [*TOOLCELL, "ask", "Six sevens?", "--model-url", model.url]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "It is \\x1b[2J42.\n"), done.stderr
    lines = [" ".join(line.split()) for line in done.stderr.splitlines()]
    wanted = ["print(6 * 7)", "42", "Input tokens 2,200", "Output tokens 15"]
    assert [line for line in lines if line in wanted] == wanted
