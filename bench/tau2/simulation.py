"""Model mode: a simulated customer talks to each agent, and the database says who succeeded."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Sequence

import openai
from msgspec import Struct

from bench.tau2 import people
from bench.tau2.agents import MAX_STEPS, Agent, BridgeAgent, CutOff, DirectAgent, Message
from bench.tau2.data import BenchError, Task, differing_rows
from bench.tau2.database import Shop
from bench.tau2.hosting import hosted, service
from bench.tau2.people import Customer, Model
from bench.tau2.server import SESSION_HEADER, create_app, retail_policy
from bench.tau2.tools import work_out
from bench.tau2.trials import Results, Trial
from toolcell.bridge import BridgeOptions
from toolcell.upstream import UpstreamError, Upstreams, mask

MAX_FAULTS_IN_A_ROW = 5
NO_KEY = "none"

_REPLY_TIMEOUT = 3600
# The greeting is no assistant message: some chat templates must start with the user, and the bridge
# would warn on every turn of an answer that it has no memory of.
_ROLE = (
    "You are a shop's support agent, in a chat with a customer. "
    f'You opened it with "{people.GREETING}" Follow these rules.\n\n'
)


class Plan(Struct, frozen=True, kw_only=True):
    tasks: Sequence[Task]
    arms: Sequence[str]
    trials: int
    concurrency: int
    rules: str
    agent: Model
    customer: Model
    judge: Model | None

    def slots(self) -> list[tuple[str, Task, int]]:
        """Arms take turns, so that both meet the same load on the model server."""
        numbers = range(1, self.trials + 1)
        return [(arm, task, n) for n in numbers for task in self.tasks for arm in self.arms]


def not_said(task: Task, transcript: Sequence[Message]) -> list[str]:
    said = [m["content"] or "" for m in transcript if m["role"] == "assistant"]
    texts = [text.lower().replace(",", "") for text in said]
    wanted = task.evaluation_criteria.communicate_info or []
    return [fact for fact in wanted if not any(fact.lower() in text for text in texts)]


async def _converse(agent: Agent, customer: Customer) -> str:
    text = people.GREETING
    try:
        while not (ending := people.ending(text := await customer.reply(text))):
            text = await agent.reply(text)
    except CutOff as cause:
        return str(cause)
    agent.transcript.append({"role": "user", "content": text})
    return ending


class _Simulation:
    def __init__(self, plan: Plan, shop: Shop, results: Results) -> None:
        self._plan = plan
        self._shop = shop
        self._results = results

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        setup, client = self._results.setup, self._plan.agent.client
        retail = await stack.enter_async_context(hosted(create_app(self._shop)))
        policy = retail_policy(retail, setup.transport, setup.engine)
        if "direct" in self._plan.arms:
            self._servers = await stack.enter_async_context(Upstreams(policy))
            await self._servers.connect("retail")
        if "bridge" in self._plan.arms:
            options = BridgeOptions(
                model_url=str(client.base_url),
                model_key=client.api_key,
                max_turns=MAX_STEPS // 2,
                timeout=_REPLY_TIMEOUT,
            )
            self._cell, url = await stack.enter_async_context(service(policy, options))
            bridge = openai.AsyncOpenAI(
                base_url=f"{url}/v1", api_key=NO_KEY, max_retries=0, timeout=_REPLY_TIMEOUT + 60
            )
            self._bridge = await stack.enter_async_context(bridge)

    def _agent(self, arm: str, session: str) -> Agent:
        fields = {"model": self._plan.agent.name, "extra_body": self._results.setup.fields}
        system = _ROLE + self._plan.rules
        if arm == "bridge":
            return BridgeAgent(self._bridge, fields, system, cell=self._cell, session=session)
        client, headers = self._plan.agent.client, {SESSION_HEADER: session}
        return DirectAgent(client, fields, system, servers=self._servers, headers=headers)

    async def _play(self, arm: str, task: Task, number: int) -> Trial:
        session = uuid.uuid4().hex
        agent = self._agent(arm, session)
        try:
            ending = await _converse(agent, Customer(self._plan.customer, task.user_scenario))
            changes = self._shop.changes(session)
        finally:
            self._shop.end(session)
        return Trial(
            arm=arm,
            task=task.id,
            number=number,
            ending=ending,
            wrong_rows=differing_rows(changes, work_out(self._shop, task).changes),
            assertions=task.assertions,
            not_said=not_said(task, agent.transcript),
            not_said_counts="COMMUNICATE" in task.evaluation_criteria.reward_basis,
            cost=agent.cost,
            transcript=agent.transcript,
        )

    async def finish(self, arm: str, task: Task, number: int) -> Trial:
        trial = self._results.trials.get((arm, task.id, number))
        if trial is None:
            trial = await self._play(arm, task, number)
            self._results.save(trial)
        if (judge := self._plan.judge) and trial.awaits(judge.name):
            verdicts = await people.judge(judge, trial.transcript, trial.assertions)
            trial.verdicts[judge.name] = verdicts
            self._results.save(trial)
        return trial


def unfinished(plan: Plan, results: Results) -> list[tuple[str, Task, int]]:
    def is_open(trial: Trial | None) -> bool:
        return trial is None or (plan.judge is not None and trial.awaits(plan.judge.name))

    slots = plan.slots()
    return [(a, task, n) for a, task, n in slots if is_open(results.trials.get((a, task.id, n)))]


async def simulate(plan: Plan, shop: Shop, results: Results, tell: Callable[[str], None]) -> None:
    """Run the trials that `results` lacks. One that a server's fault ends is left for next time."""
    waiting = unfinished(plan, results)[::-1]
    total = len(plan.slots())
    done, faults = total - len(waiting), 0
    tell(f"{done} of {total} trials are already in {results.folder}")
    if not waiting:
        return
    simulation = _Simulation(plan, shop, results)
    models = filter(None, (plan.agent, plan.customer, plan.judge))
    keys = [model.client.api_key for model in models if model.client.api_key != NO_KEY]

    async def work() -> None:
        nonlocal done, faults
        while waiting and faults < MAX_FAULTS_IN_A_ROW:
            arm, task, number = waiting.pop()
            name = f"{arm}, task {task.id}, trial {number}"
            try:
                trial = await simulation.finish(arm, task, number)
            except (openai.OpenAIError, UpstreamError, BenchError) as error:
                faults += 1
                tell(f"{name}: not finished: {mask(str(error), keys)!r:.300}")
            else:
                done, faults = done + 1, 0
                score = "match" if trial.matched else "no match"
                cost = f"{trial.cost.turns} turns, {trial.cost.seconds:.1f} s"
                tell(f"[{done}/{total}] {name}: {score} ({trial.ending}), {cost}")

    async with contextlib.AsyncExitStack() as stack:
        await simulation.open(stack)
        async with asyncio.TaskGroup() as group:
            for _ in range(plan.concurrency):
                group.create_task(work())
    if waiting:
        tell(f"Stopped after {MAX_FAULTS_IN_A_ROW} faults in a row")
