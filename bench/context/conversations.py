"""Play a job each way. Only the model is scripted: servers, bridge and sandbox are real."""

import contextlib
import json
from typing import Any

import openai
import tomli_w
from msgspec import Struct

from bench.context.jobs import Job
from bench.tau2.agents import Agent, BridgeAgent, DirectAgent
from bench.tau2.data import BenchError
from bench.tau2.hosting import hosted, service
from tests.bridge.model_double import NAME, ModelDouble, Reply, call, script
from toolcell.bridge import BridgeOptions
from toolcell.policy import parse_policy
from toolcell.upstream import Upstreams

CODE = "code execution"

Body = dict[str, Any]

_SYSTEM = "You are an assistant for a shop's staff."
_ACCESS = {
    "read": ["get_*", "list_*", "search*"],
    "write": ["create_*", "update_*", "delete_*", "add_*", "refund"],
}


class Conversation(Struct, frozen=True):
    """`requests` are the bodies that the model server got, in order."""

    way: str
    requests: list[Body]
    answer: str


def _last(body: Body) -> str:
    return str(body["messages"][-1]["content"])


def _direct_turn(job: Job, arguments: dict[str, Any], body: Body) -> Reply:
    if body["messages"][-1]["role"] == "user":
        return Reply(calls=[call(job.tool, **arguments)])
    return Reply(json.dumps(job.read(json.loads(_last(body)))))


def _code_turn(job: Job, body: Body) -> Reply:
    """Uses no tool whose signature it has not been shown, as a model could not."""
    signature = f"mcp.{job.server}.{job.tool}("
    outputs = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    scripts = list(job.scripts)
    if signature not in body["tools"][0]["function"]["description"]:
        scripts.insert(0, f"print(search_tools({job.query!r}))")
        if outputs and signature not in outputs[0]:
            return Reply(f"The search did not show {signature}...)")
    if len(outputs) < len(scripts):
        return Reply(calls=[script(scripts[len(outputs)])])
    try:
        return Reply(json.dumps(json.loads(outputs[-1])))
    except ValueError:
        return Reply(outputs[-1])


async def _talk(way: str, agent: Agent, job: Job, model: ModelDouble) -> Conversation:
    model.reset()
    answer = await agent.reply(job.question)
    if agent.cost.failed_calls:
        raise BenchError(f"{job.title}, {way}: a call or script failed: {answer:.300}")
    return Conversation(way, model.requests, answer)


async def play(job: Job, engine: str = "wasm") -> list[Conversation]:
    """Each direct variant, then code execution. Raises BenchError unless all give one answer."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        servers = {}
        for name, server in job.servers.items():
            url = await enter(hosted(server.streamable_http_app(json_response=True)))
            servers[name] = {"url": f"{url}/mcp", **_ACCESS}
        policy = parse_policy(tomli_w.dumps({"version": 1, "engine": engine, "servers": servers}))
        model = await enter(ModelDouble())
        upstreams = await enter(Upstreams(policy))
        cell, bridge = await enter(service(policy, BridgeOptions(model_url=model.url)))

        async def common(url: str) -> tuple[Any, ...]:
            client = await enter(openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
            return client, {"model": NAME}, _SYSTEM

        played = []
        for way, arguments in job.direct.items():
            model.fallback = lambda body, arguments=arguments: _direct_turn(job, arguments, body)
            direct = DirectAgent(*await common(model.url), servers=upstreams)
            played.append(await _talk(way, direct, job, model))
        model.fallback = lambda body: _code_turn(job, body)
        coder = BridgeAgent(*await common(f"{bridge}/v1"), cell=cell, session="context")
        played.append(await _talk(CODE, coder, job, model))
    if len({conversation.answer for conversation in played}) > 1:
        answers = "; ".join(f"{c.way}: {c.answer:.300}" for c in played)
        raise BenchError(f"{job.title}: the answers differ: {answers}")
    return played
