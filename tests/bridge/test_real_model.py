"""The bridge before a real model server. It proves the wire, and nothing about task success.

Start a server as docs/bridge.md says, and set TOOLCELL_TEST_MODEL_URL.
"""

import os

import openai
import pytest

from tests.bridge.agent import Agent, bridged, token
from toolcell.contract import Grant

pytestmark = pytest.mark.model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDITOR = Grant(tenant="acme", scopes=frozenset({"audit"}))


@pytest.fixture
def url():
    if not (url := os.environ.get("TOOLCELL_TEST_MODEL_URL")):
        pytest.fail("set TOOLCELL_TEST_MODEL_URL to a server with SmolLM2: see docs/bridge.md")
    return url


def small_agent(client, stream, max_tokens):
    client = client.with_options(api_key=token(policy="bare"))
    return Agent(client, stream=stream, model=MODEL, temperature=0, max_tokens=max_tokens)


async def test_it_answers_and_counts_tokens(cell, url, stream):
    async with bridged(cell, url) as client:
        agent = small_agent(client, stream, max_tokens=8)
        assert (await agent.say("Tell a long story.")).strip()
    assert (agent.finish, agent.usage.completion_tokens) == ("length", 8)
    assert agent.bill["peak_context"] == agent.usage.total_tokens > 50
    assert agent.warnings == []


async def test_a_script_that_it_writes_runs_and_it_reads_the_output(cell, url, stream):
    async with bridged(cell, url, fenced_code=True, max_turns=2) as client:
        agent = small_agent(client, stream, max_tokens=30)
        # Without examples, this model talks on until it is cut off, and then nothing may run.
        for total in ("1 + 1", "7 + 4"):
            agent.messages.append({"role": "user", "content": f"Print {total}."})
            agent.messages.append(
                {"role": "assistant", "content": f"```python\nprint({total})\n```"}
            )
        await agent.say("Print 2 + 3.")
    [run] = agent.bill["runs"]
    record = await cell.get(run, grant=AUDITOR)
    assert record.result.stdout == "5\n"
    assert agent.bill["turns"] == 2 and agent.bill["input_tokens"] > agent.bill["peak_context"]


async def test_it_lists_its_model_and_refuses_another(cell, url):
    async with bridged(cell, url) as client:
        assert MODEL in [model.id for model in (await client.models.list()).data]
        with pytest.raises((openai.BadRequestError, openai.NotFoundError), match="other"):
            await Agent(client, model="other").say("hi")
