"""Ordinary tool calling, with a limit on turns, also for a model that has no tool parser."""

import json
import re
from typing import Any

from openai.types.chat import ChatCompletionMessageFunctionToolCall as ToolCall

from bench.tau2.agents import CutOff, DirectAgent, Message, first_choice

# SmolLM2 was trained to write its calls as a JSON list inside these tags.
_PROMPT = """You answer questions by calling functions. You have access to the following tools:
<tools>{tools}</tools>

To call them, reply in exactly this format, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
"""
_RESULT = "The call returned:\n{}\n\nNow answer the question in words, or make another call."
_CALLS = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class LimitedAgent(DirectAgent):
    def __init__(self, *common: Any, max_turns: int, **options: Any) -> None:
        super().__init__(*common, **options)
        self._max_turns = max_turns

    async def _complete(self, tools: list[Message]) -> Any:
        if self.cost.turns >= self._max_turns:
            raise CutOff("max_turns")
        return await self._ask(tools)

    async def _ask(self, tools: list[Message]) -> Any:
        return await super()._complete(tools)


class PromptedAgent(LimitedAgent):
    """Puts the definitions into the system message, and reads the calls from the reply's text."""

    async def _ask(self, tools: list[Message]) -> Any:
        system, *rest = self._messages
        prompt = _PROMPT.format(tools=json.dumps(tools)) + system["content"]
        messages = [{"role": "system", "content": prompt}, *map(_as_text, rest)]
        reply = await self._client.chat.completions.create(messages=messages, **self._fields)
        message = first_choice(reply).message
        if found := _CALLS.search(message.content or ""):
            message.tool_calls = _calls(found[1])
        return reply


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": _RESULT.format(message["content"])}
    return {"role": message["role"], "content": message["content"]}


def _calls(text: str) -> list[ToolCall]:
    try:
        written = [(c["name"], json.dumps(c.get("arguments", {}))) for c in json.loads(text)]
    except (ValueError, TypeError, KeyError):
        written = [("", text)]
    return [
        ToolCall(id=f"call_{n}", type="function", function={"name": name, "arguments": arguments})
        for n, (name, arguments) in enumerate(written)
    ]
