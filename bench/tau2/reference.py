"""Reference mode: each task's own calls as one script, through the service over HTTP."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import zip_longest

import aiohttp
import msgspec
from msgspec import Struct

from bench.tau2.data import Outcome, Reply, Task, differing_rows
from bench.tau2.database import Shop
from bench.tau2.hosting import hosted, service
from bench.tau2.server import create_app, retail_policy
from toolcell.contract import Result

# Records are turned back into text inside the sandbox, so its floats and key order are checked too.
_CALL = """\
try:
    value = mcp.retail.{name}(**{arguments!r})
    text = value if isinstance(value, str) else json.dumps(value)
    replies.append({{"tool": {name!r}, "result": text}})
except ToolError as error:
    replies.append({{"tool": {name!r}, "error": str(error)}})
"""


class Round(Struct, frozen=True):
    """All tasks, on one engine and one transport."""

    engine: str
    transport: str
    tasks: int
    calls: int
    failed_calls: int
    changed_rows: int
    seconds: float
    mismatches: dict[str, list[str]]


def script_for(task: Task) -> str:
    calls = (_CALL.format(name=action.name, arguments=action.arguments) for action in task.actions)
    return f"replies = []\n{''.join(calls)}replies\n"


def mismatches(found: Outcome, expected: Outcome) -> list[str]:
    problems = [
        f"call {number}: expected {theirs!r:.200}, got {ours!r:.200}"
        for number, (ours, theirs) in enumerate(zip_longest(found.actions, expected.actions), 1)
        if ours != theirs
    ]
    return problems + [f"{row} differs" for row in differing_rows(found.changes, expected.changes)]


async def _run(http: aiohttp.ClientSession, shop: Shop, task: Task, engine: str) -> Outcome | str:
    session = uuid.uuid4().hex
    request = {"code": script_for(task), "session": session, "engine": engine}
    try:
        async with http.post("/execute", json=request) as response:
            if response.status != 200:
                return f"HTTP {response.status}: {await response.text()}"
            result = msgspec.json.decode(await response.read(), type=Result)
        if result.status != "ok":
            return f"the run ended as {result.status}: {result.error}"
        if result.warnings:
            return f"the run gave warnings: {result.warnings}"
        return Outcome(task.id, msgspec.convert(result.result, list[Reply]), shop.changes(session))
    finally:
        shop.end(session)


async def _round(
    http: aiohttp.ClientSession, shop: Shop, tasks: Sequence[Task], engine: str, concurrency: int
) -> list[Outcome | str]:
    slots = asyncio.Semaphore(concurrency)

    async def one(task: Task) -> Outcome | str:
        async with slots:
            return await _run(http, shop, task, engine)

    return await asyncio.gather(*map(one, tasks))


async def rounds(
    shop: Shop,
    tasks: Sequence[Task],
    expected: Mapping[str, Outcome],
    *,
    engines: Sequence[str],
    transports: Sequence[str],
    concurrency: int,
) -> AsyncIterator[Round]:
    async with hosted(create_app(shop)) as retail:
        for engine, transport in ((e, t) for e in engines for t in transports):
            async with (
                service(retail_policy(retail, transport, engine)) as (_, url),
                aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http,
            ):
                started = time.perf_counter()
                found = await _round(http, shop, tasks, engine, concurrency)
                seconds = time.perf_counter() - started
            problems = {
                task.id: [one] if isinstance(one, str) else mismatches(one, expected[task.id])
                for task, one in zip(tasks, found, strict=True)
            }
            outcomes = [one for one in found if isinstance(one, Outcome)]
            replies = [reply for outcome in outcomes for reply in outcome.actions]
            yield Round(
                engine=engine,
                transport=transport,
                tasks=len(tasks),
                calls=len(replies),
                failed_calls=sum(reply.error is not None for reply in replies),
                changed_rows=sum(len(outcome.changes) for outcome in outcomes),
                seconds=seconds,
                mismatches={name: lines for name, lines in problems.items() if lines},
            )
