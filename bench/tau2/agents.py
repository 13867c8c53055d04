"""The two agents under test: one calls tools itself, and one talks to the bridge."""

import contextlib
import json
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import openai
from msgspec import Struct

from toolcell import Toolcell
from toolcell.bridge import Accounting
from toolcell.service import render
from toolcell.upstream import Upstreams

Message = dict[str, Any]

MAX_STEPS = 200
MAX_FAILED_CALLS = 10

# Servers give an overflow no status or code of their own. Any other 400 is a fault of the set-up.
_OVERFLOW = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long")


class CutOff(Exception):
    """The agent lost the task: the conversation ends, and scores 0. `str()` names the cause."""


class Cost(Struct, kw_only=True):
    """What the agent used. The customer's and the judge's tokens and time are not in it."""

    input_tokens: int = 0
    output_tokens: int = 0
    turns: int = 0
    tool_calls: int = 0
    failed_calls: int = 0
    steps: int = 0
    seconds: float = 0
    warnings: set[str] = set()


class Agent(ABC):
    """One conversation. `fields` go into each request."""

    def __init__(self, client: openai.AsyncOpenAI, fields: Mapping[str, Any], system: str) -> None:
        self._client = client
        self._fields = fields
        self._messages: list[Message] = [{"role": "system", "content": system}]
        self.cost = Cost()
        self.transcript: list[Message] = []
        """All that was said, with calls, scripts and their results."""

    async def reply(self, text: str) -> str:
        """Raises CutOff, openai.OpenAIError, or the UpstreamError of a tool's server."""
        self._add({"role": "user", "content": text})
        self._step(1)
        started = time.perf_counter()
        try:
            answer = await self._answer()
        except openai.APIStatusError as error:
            if error.status_code in (400, 413) and _OVERFLOW.search(error.message.lower()):
                raise CutOff("context_overflow") from None
            raise
        finally:
            self.cost.seconds += time.perf_counter() - started
        if not answer.strip():
            raise CutOff("empty_reply")
        self._add({"role": "assistant", "content": answer})
        self._step(1)
        return answer

    @abstractmethod
    async def _answer(self) -> str: ...

    def _add(self, message: Message) -> None:
        self._messages.append(message)
        self.transcript.append(message)

    def _step(self, steps: int) -> None:
        self.cost.steps += steps
        if self.cost.failed_calls >= MAX_FAILED_CALLS:
            raise CutOff("too_many_errors")
        if self.cost.steps >= MAX_STEPS:
            raise CutOff("max_steps")


def first_choice(reply: Any) -> Any:
    if not getattr(reply, "choices", None):
        raise openai.OpenAIError("the reply is not a chat completion")
    return reply.choices[0]


class DirectAgent(Agent):
    """Ordinary tool calling: the model sees every definition and every result."""

    def __init__(
        self,
        *common: Any,
        servers: Upstreams,
        headers: Mapping[str, str] = {},
        allowed: Callable[[str, str], object] = lambda server, tool: True,
    ) -> None:
        super().__init__(*common)
        self._servers = servers
        self._headers = headers
        listed = [(name, spec) for name, specs in servers.listings.items() for spec in specs]
        listed = [(name, spec) for name, spec in listed if allowed(name, spec.name)]
        uses = Counter(spec.name for _, spec in listed)
        self._tools = {
            spec.name if uses[spec.name] == 1 else f"{server}_{spec.name}": (server, spec)
            for server, spec in listed
        }

    async def _answer(self) -> str:
        functions = [
            {"name": name, "description": spec.description, "parameters": spec.input_schema}
            for name, (_, spec) in self._tools.items()
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        while True:
            reply = await self._complete(tools)
            choice = first_choice(reply)
            self.cost.turns += 1
            if reply.usage:
                self.cost.input_tokens += reply.usage.prompt_tokens
                self.cost.output_tokens += reply.usage.completion_tokens
            else:
                self.cost.warnings.add("usage_incomplete")
            if choice.finish_reason == "length":
                raise CutOff("reply_cut_off")
            if not choice.message.tool_calls:
                return choice.message.content or ""
            calls = [call.to_dict() for call in choice.message.tool_calls]
            self._add({"role": "assistant", "content": choice.message.content, "tool_calls": calls})
            for call in calls:
                text = await self._call(call["function"])
                self._add({"role": "tool", "tool_call_id": call["id"], "content": text})
            self._step(2)

    async def _complete(self, tools: list[Message]) -> Any:
        return await self._client.chat.completions.create(
            messages=self._messages, tools=tools, **self._fields
        )

    async def _call(self, function: dict[str, str]) -> str:
        self.cost.tool_calls += 1
        try:
            arguments = msgspec.json.decode(function["arguments"] or "{}", type=dict[str, Any])
        except msgspec.DecodeError as error:
            # A model server refuses a history that holds broken arguments.
            function["arguments"] = "{}"
            return self._failed(f"The arguments are not a JSON object: {error}")
        if function["name"] not in self._tools:
            return self._failed(f"There is no tool {function['name']}")
        server, spec = self._tools[function["name"]]
        # As a write, so that nothing is ever sent twice.
        reply = await self._servers.call(
            server,
            spec.name,
            arguments,
            write=True,
            headers=self._headers,
            results="text",
            max_bytes=2**25,
        )
        return self._failed(reply.error) if reply.error else str(json.loads(reply.value))

    def _failed(self, message: str) -> str:
        self.cost.failed_calls += 1
        return f"Error: {message}"


class BridgeAgent(Agent):
    """The same conversation with no `tools`, sent to the bridge of `cell`."""

    def __init__(self, *common: Any, cell: Toolcell, session: str) -> None:
        super().__init__(*common)
        self._cell = cell
        self._headers = {"Toolcell-Session": session}

    async def _answer(self) -> str:
        try:
            reply = await self._client.chat.completions.create(
                messages=self._messages, extra_headers=self._headers, **self._fields
            )
        except openai.APIStatusError as error:
            with contextlib.suppress(KeyError):
                await self._account(error.response.json()["toolcell"])
            raise
        turns = await self._account(reply.toolcell)
        self._step(2 * (turns - 1))
        choice = first_choice(reply)
        if choice.finish_reason == "length":
            raise CutOff("reply_cut_off")
        return choice.message.content or ""

    async def _account(self, field: object) -> int:
        used = msgspec.convert(field, Accounting)
        self.cost.input_tokens += used.input_tokens
        self.cost.output_tokens += used.output_tokens
        self.cost.turns += used.turns
        self.cost.warnings |= {notice.kind for notice in used.warnings}
        for run in used.runs:
            record = await self._cell.get(run)
            result = record.result
            failed = sum(call.status != "ok" for call in result.calls)
            self.cost.tool_calls += len(result.calls)
            # A script that fails by itself counts like a call with broken arguments.
            self.cost.failed_calls += max(failed, result.status != "ok")
            self.transcript.append({"role": "script", "content": record.request.code})
            self.transcript.append({"role": "tool", "content": render(result)})
        return used.turns
