"""Runs a script on the Monty engine alone, against a host whose tools are a few lines each."""

import asyncio
import json
from dataclasses import dataclass

from toolcell.engines.base import Delivery, Job, Meter, Outcome
from toolcell.limits import Limits
from toolcell.script import prepare

TOOLS = ("echo", "fail", "deny", "hang", "refund", "pages", "circle")
START_NS = 1_800_000_000 * 10**9


class TableHost:
    """Answers at once, except `hang`. The clock jumps over each sleep."""

    def __init__(self, *, room=10_000, newest_first=False):
        self.meter = Meter()
        self.now_ns = START_NS
        self.stdout = ""
        self.calls = []
        self.cancelled = []
        self.most_in_flight = 0
        self.printed = asyncio.Event()
        self.blocked = asyncio.Event()
        self._released = asyncio.Event()
        self._room = room
        self._newest_first = newest_first
        self._answers = []

    def release(self):
        """Answer the `hang` that the script is waiting for."""
        self._released.set()

    def write(self, stream, text):
        self.stdout += text
        self.printed.set()
        return len(self.stdout) <= self._room

    def start(self, invocation):
        self.calls.append(invocation)
        if invocation.name != "hang":
            self._answers.append(_answer(invocation))
        self.most_in_flight = max(self.most_in_flight, len(self._answers))

    def cancel(self, id):
        self.cancelled.append(id)

    async def wait(self, only=None, until_ns=None):
        for answer in self._answers[:: -1 if self._newest_first else 1]:
            if only in (None, answer.id):
                self._answers.remove(answer)
                return answer
        if until_ns is None:
            self.blocked.set()
            await self._released.wait()
            return Delivery(only)
        self.now_ns = max(self.now_ns, until_ns)
        return None


def _answer(call):
    args, keywords = json.loads(call.arguments)
    if call.name in ("fail", "deny"):
        error = "ToolError" if call.name == "fail" else "ToolDenied"
        return Delivery(call.id, error=error, message="not today")
    value = args[0] if args else keywords
    if call.paged:
        page = keywords.get("page", 0)
        following = {"page": 1 if call.name == "circle" else page + 1}
        value = [[2 * page, 2 * page + 1], following if page < 2 else None]
    return Delivery(call.id, json.dumps(value).encode())


def job_of(code, *, seed=1, skills=None, **limits):
    script = prepare(code)
    return Job(
        script=script,
        limits=Limits(**limits),
        seed=seed,
        tools=TOOLS,
        servers=("shop",),
        writes=frozenset(ref.name for ref in script.references if ref.name.endswith("refund")),
        skills={name: prepare(source) for name, source in (skills or {}).items()},
    )


@dataclass
class Ran:
    outcome: Outcome
    host: TableHost

    @property
    def failure(self):
        return self.outcome.failure

    @property
    def value(self):
        assert self.failure is None, self.failure
        return json.loads(self.outcome.result or "null")

    @property
    def warned(self):
        return [warning.kind for warning in self.outcome.warnings]
