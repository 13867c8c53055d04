"""A turn whose answer the caller never got: the next one tells the model what it did."""

import asyncio
import json

import openai
import pytest

from tests.bridge.agent import Agent, outputs, tool
from tests.bridge.model_double import Reply, failure, script
from tests.bridge.setups import *  # noqa: F403
from toolcell.contract import Decision, Grant

EMAIL = "mcp.shop.send_email(to='bo@example.com')"
MAILING = Reply(calls=[script(f"{EMAIL}\nprint('mailed')")])
APPROVER = Grant(subject="boss", tenant="acme", scopes=frozenset({"approve"}))


@pytest.fixture
def agent(client):
    return Agent(client, tools=[tool("lookup", key="string")])


async def fail_after(agent, model, *replies):
    model.plan(*replies, failure(500, "oops"))
    with pytest.raises(openai.APIStatusError):
        await agent.say("Do it.")


async def told(agent, model):
    model.plan(Reply("ok"))
    assert await agent.say("Did it work?") == "ok"
    return outputs(model.requests[-1])


@pytest.mark.parametrize("filler", [[], [{"role": "assistant", "content": "Sorry, an error."}]])
async def test_a_write_before_a_failure_is_shown_once_and_stays(agent, model, shop, filler):
    await fail_after(agent, model, Reply(calls=[script("mcp.shop.add(1, 2)")]), MAILING)
    agent.messages += filler
    [output] = await told(agent, model)
    assert "mailed" in output and "shop.send_email (done)" in output
    assert await told(agent, model) == [output] and len(shop.writes()) == 1


async def test_a_write_outlasts_several_failures(agent, model):
    await fail_after(agent, model, MAILING)
    await fail_after(agent, model)
    [output] = await told(agent, model)
    assert "mailed" in output


async def test_a_write_is_shown_after_the_caller_hung_up(agent, model):
    model.plan(MAILING, Reply(hold=asyncio.Event()))
    asking = asyncio.create_task(agent.say("Do it."))
    await asyncio.wait_for(model.holding.wait(), 60)
    asking.cancel()
    assert "mailed" in (await told(agent, model))[0]


async def test_a_write_before_dropped_tool_calls_is_shown(agent, model):
    model.plan(Reply(calls=[script(f"{EMAIL}\nlookup(key='a')")]))
    await agent.say("Do it.")
    agent.messages.pop()
    [output] = await told(agent, model)
    assert "shop.send_email (done)" in output and "stopped at lookup" in output
    assert "goes on by itself" not in output


async def test_all_of_a_dropped_turn_with_pauses_is_shown(agent, model):
    model.plan(Reply(calls=[script("len(lookup(key='a'))")]), MAILING, Reply("Sent."))
    await agent.say("Do it.")
    await agent.give("PRIVATE")
    del agent.messages[1:]
    looked, mailed = await told(agent, model)
    assert "\n7" in looked and "mailed" in mailed and "PRIVATE" not in json.dumps(model.requests)


async def test_a_run_left_waiting_is_followed_to_its_outcome(agent, model, cell):
    await fail_after(agent, model, Reply(calls=[script("mcp.shop.refund('o1', 5)\n'refunded'")]))
    model.plan(Reply("Not yet."))
    assert "[Waiting for approval" in await agent.say("Well?")
    [waiting] = agent.bill["pending"]
    await cell.resume(waiting["run"], [Decision(waiting["call_id"], True)], grant=APPROVER)
    asked, outcome = await told(agent, model)
    assert "waiting for approval" in asked and "refunded" in outcome


async def test_another_session_is_told_nothing(agent, model):
    await fail_after(agent, model, MAILING)
    agent.session = "another"
    assert await told(agent, model) == []


async def test_with_no_session_only_the_tools_are_named(agent, model):
    agent.messages.append({"role": "system", "content": agent.session})
    agent.session = None
    await fail_after(agent, model, MAILING)
    [output] = await told(agent, model)
    assert "shop.send_email" in output and agent.warnings == ["memory_ambiguous"]
    assert "mailed" not in json.dumps(model.requests[-1])
