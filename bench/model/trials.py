"""Asks one server's questions, through `toolcell serve` or by direct calls."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import httpx2
import openai
from msgspec import Struct

from bench.model.direct import LimitedAgent, PromptedAgent
from bench.model.questions import Question
from bench.model.servers import SERVERS, policy_text
from bench.speed.processes import served
from bench.tau2.agents import CutOff
from toolcell import parse_policy
from toolcell.upstream import Upstreams

_TIMEOUT = 900
# A shape is learned from a tool's first few replies, and stored a moment later.
_EARLIER_RUNS, _STORED_WITHIN = 6, 3


class Setup(Struct, frozen=True):
    """`python` runs the Toolcell under test, which may be another version."""

    url: str
    model: str
    key: str
    fenced: bool
    max_turns: int
    max_tokens: int
    python: str
    folder: Path

    @property
    def fields(self) -> dict[str, object]:
        return {"model": self.model, "temperature": 0, "max_tokens": self.max_tokens}


class Trial(Struct, kw_only=True):
    """One question. An answer is right only if some tool call succeeded, so a guess never is."""

    arm: str
    server: str
    question: str
    right: bool
    first_try: bool
    turns: int
    input_tokens: int
    output_tokens: int
    seconds: float
    transcript: list[object]


async def through_toolcell(setup: Setup, asked: Sequence[Question]) -> AsyncIterator[Trial]:
    name = asked[0].server
    options = ["--model-url", setup.url, "--max-turns", str(setup.max_turns)]
    options += ["--model-timeout", f"{_TIMEOUT}s", *["--fenced-code"] * setup.fenced]
    with served(policy_text(name, setup.folder), *options, python=setup.python) as (url, _):
        async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
            for _ in range(_EARLIER_RUNS):
                reply = await http.post("/execute", json={"code": SERVERS[name].earlier_use})
                assert reply.json()["status"] == "ok", reply.text
            await asyncio.sleep(_STORED_WITHIN)
            for question in asked:
                yield await _ask_bridge(http, setup, question)


async def _ask_bridge(http: httpx2.AsyncClient, setup: Setup, question: Question) -> Trial:
    messages = [
        {"role": "system", "content": SERVERS[question.server].system},
        {"role": "user", "content": question.text},
    ]
    started = time.perf_counter()
    reply = await http.post("/v1/chat/completions", json={"messages": messages, **setup.fields})
    seconds, body = time.perf_counter() - started, reply.json()
    if reply.status_code not in (200, 400, 504):
        raise SystemExit(f"The bridge answered {reply.status_code}: {reply.text}")
    answer = body["choices"][0]["message"]["content"] or "" if reply.is_success else ""
    cost = body["toolcell"]
    records = [(await http.get(f"/executions/{run}")).json() for run in cost["runs"]]
    results = [record["result"] for record in records]
    called = any(call["status"] == "ok" for result in results for call in result["calls"])
    right = called and question.accepts(answer)
    scripts = [
        {"script": record["request"]["code"]}
        | {key: record["result"].get(key) for key in ("stdout", "result", "error", "warnings")}
        for record in records
    ]
    return Trial(
        arm="toolcell",
        server=question.server,
        question=question.text,
        right=right,
        first_try=right and cost["turns"] == len(results) + 1 == 2,
        turns=cost["turns"],
        input_tokens=cost["input_tokens"],
        output_tokens=cost["output_tokens"],
        seconds=seconds,
        transcript=[*scripts, answer or body.get("error")],
    )


async def by_direct_calls(setup: Setup, asked: Sequence[Question]) -> AsyncIterator[Trial]:
    name = asked[0].server
    server = SERVERS[name]
    kind = PromptedAgent if setup.fenced else LimitedAgent
    client = openai.AsyncOpenAI(base_url=setup.url, api_key=setup.key, timeout=_TIMEOUT)
    policy = parse_policy(policy_text(name, setup.folder))
    async with client, Upstreams(policy) as servers:
        await servers.connect(name)
        for question in asked:
            agent = kind(
                client,
                setup.fields,
                server.system,
                servers=servers,
                allowed=policy.rule,
                max_turns=setup.max_turns,
            )
            try:
                answer = await agent.reply(question.text)
            except CutOff as cause:
                answer = ""
                agent.transcript.append({"cut_off": str(cause)})
            cost = agent.cost
            right = cost.tool_calls > cost.failed_calls and question.accepts(answer)
            yield Trial(
                arm="direct",
                server=name,
                question=question.text,
                right=right,
                first_try=right and not cost.failed_calls,
                turns=cost.turns,
                input_tokens=cost.input_tokens,
                output_tokens=cost.output_tokens,
                seconds=cost.seconds,
                transcript=agent.transcript,
            )


ARMS = {"toolcell": through_toolcell, "direct": by_direct_calls}
