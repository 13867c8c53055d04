"""A dry run through the bridge never sends a write."""

import openai
import pytest

from tests.bridge.agent import Agent, outputs, tool
from tests.bridge.model_double import Reply, script

EMAIL = "mcp.shop.send_email(to='bo@example.com')"
DRY_RUN = {"mode": "dry_run"}


async def test_a_mode_in_the_query_narrows_every_script(agent, model, shop):
    model.plan(Reply(calls=[script(EMAIL)]), Reply("Planned."))
    await agent.say("go", extra_query=DRY_RUN)
    assert "planned, not sent" in outputs(model.requests[1])[0]
    model.plan(Reply(calls=[script(EMAIL)]), Reply("Denied."))
    await agent.say("again", extra_query={"mode": "read"})
    assert "send_email" not in model.requests[2]["tools"][0]["function"]["description"]
    assert "denied" in outputs(model.requests[3])[1] and shop.writes() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_body": DRY_RUN},
        {"extra_body": {"mode": "read"}},
        {"extra_body": {"dry_run": True}},
        {"extra_query": {"dry_run": "true"}},
    ],
    ids=str,
)
async def test_a_dry_run_that_would_be_ignored_is_refused(client, model, fields):
    with pytest.raises(openai.BadRequestError, match="mode=dry_run"):
        await Agent(client).say("go", **fields)
    assert model.requests == []


async def test_a_model_servers_own_mode_is_passed_on(client, model):
    model.plan(Reply("ok"))
    await Agent(client).say("go", extra_body={"mode": "instruct"})
    assert model.requests[0]["mode"] == "instruct"


async def test_a_dry_run_request_cannot_resume_a_run_that_writes(client, model, shop):
    agent = Agent(client, tools=[tool("lookup", key="string")])
    model.plan(Reply(calls=[script(f"lookup(key='a')\n{EMAIL}")]), Reply("Sent."))
    await agent.say("go")
    with pytest.raises(openai.BadRequestError, match="would go on in write mode"):
        await agent.give("x", extra_query=DRY_RUN)
    assert shop.writes() == []
    assert (await agent.send(), len(shop.writes())) == ("Sent.", 1)
