"""The real-model benchmark's checker, and its whole run against a scripted model."""

import asyncio
import json
import sys
from decimal import Decimal

import pytest

from bench.model.questions import Question, questions
from tests.bridge.model_double import ModelDouble, Reply

TEAM = Question("s", "Which team?", "billing", ["billing", "platform"])
TOTAL = Question("s", "What is the sum?", Decimal("1234.50"))


@pytest.mark.parametrize(
    ("question", "reply", "is_right"),
    [
        (TOTAL, "It is $1,234.5.", True),
        (TOTAL, "It is 11234.5.", False),
        (TOTAL, "```python\nprint(1234.5)\n```", False),
        (TOTAL, "1234.5 " + "9 " * 400, False),
        (TEAM, "The Billing team.", True),
        (TEAM, "Billing or platform.", False),
        (TEAM, "The prebilling team.", False),
    ],
)
def test_an_answer_is_checked(question, reply, is_right):
    assert question.accepts(reply) is is_right


def test_the_halves_share_no_question_and_cover_every_server():
    tune, held_out = questions("tune"), questions("held-out")
    assert len({question.text for question in tune + held_out}) == 44
    assert {q.server for q in tune} == {q.server for q in held_out} and len(tune) == 22


def answer(request):
    """Calls the tool for the question about Kathmandu, and guesses the others' right answers."""
    text = json.dumps(request["messages"])
    arguments = {"source_timezone": "UTC", "time": "10:00", "target_timezone": "Asia/Kathmandu"}
    if "10:00 UTC" not in text or "15:45" in text:
        return Reply("It is 11:30, 15:45 or 12.")
    if "<tools>" in text:
        call = {"name": "convert_time", "arguments": arguments}
        return Reply(f"<tool_call>{json.dumps([call])}</tool_call>")
    return Reply(f"```python\nprint(convert_time(**{arguments}))\n```")


async def test_only_an_answer_from_a_tool_counts_in_either_arm(tmp_path):
    async with ModelDouble(fallback=answer) as model:
        options = ["--model-url", model.url, "--fenced-code", "--servers", "time"]
        command = [sys.executable, "-m", "bench.model", *options, "--out", tmp_path]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        table = (await process.communicate())[0].decode()
    assert "| Right | 1 of 3 (33%) | 1 of 3 (33%) |" in table
    assert "| Turns for a question | 1.3 | 1.3 |" in table
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")
