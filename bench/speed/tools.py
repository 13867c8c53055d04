"""Scripts that call tools. One SDK client drives each service, and they share one upstream."""

import contextlib
import json
import statistics
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from mcp import Client

from bench.speed import jobs, stage
from bench.speed.measure import Row, Timing, interleave, sampler, versus

_FURTHER = 100
# Each upstream, the command that serves it over HTTP, and the jobs that are timed against it.
_UPSTREAMS = {
    "stdio": (None, ["small"]),
    "HTTP": ([*stage.ORDERS, "--transport", "http"], ["small", "one call", "50 pages"]),
    "HTTP, structured": (
        [sys.executable, "-m", "bench.speed.typed_orders"],
        ["one call", "50 pages"],
    ),
}


async def _text(client: Client, tool: str, arguments: dict[str, Any]) -> str:
    result = await client.call_tool(tool, arguments)
    return str(getattr(result.content[0], "text", result))


async def _value(client: Client, tool: str, arguments: dict[str, Any]) -> Any:
    reply = await client.call_tool(tool, arguments)
    if (structured := reply.structured_content) is not None:
        return structured.get("result", structured)
    return json.loads(getattr(reply.content[0], "text", ""))


async def _natively(client: Client, job: str) -> str:
    if job == "one call":
        ask: dict[str, Any] = {"status": "open", "fields": jobs.FIELDS}
        return jobs.overdue(await _value(client, "search", ask))
    orders, ask = [], {"status": "open", "limit": 1000}
    while True:
        page = await _value(client, "list_orders", ask)
        orders += page["orders"]
        if not page["next_cursor"]:
            return jobs.overdue(orders)
        ask["cursor"] = page["next_cursor"]


def _sdk(url: str) -> Client:
    """At its fastest: it would otherwise check each structured result against its schema."""
    return Client(f"{url}/mcp", validate_tool_results=False)


def _facts() -> tuple[str, dict[str, str]]:
    orders = jobs.open_orders()
    answer = jobs.overdue(orders)
    return orders[0]["id"], {"small": "open", "one call": answer, "50 pages": answer}


async def code_mode(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    id, answers = _facts()
    fastmcp = [stage.peer_python("fastmcp", peer), stage.HERE / "peers/run_fastmcp.py"]
    for name, (command, timed) in _UPSTREAMS.items():
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_context
            if command:
                upstream, _ = enter(stage.listening(command))
                policy, source = stage.reading("orders", upstream), ["--url", f"{upstream}/mcp"]
                bare = await stack.enter_async_context(_sdk(upstream))
            else:
                policy = f'[servers.orders]\ncommand = {json.dumps(stage.ORDERS)}\nread = ["*"]'
                source = ["--stdio", sys.executable, str(stage.ORDERS_FILE)]
            urls = enter(stage.served(policy))[0], enter(stage.listening([*fastmcp, *source]))[0]
            ours, theirs = [await stack.enter_async_context(Client(f"{url}/mcp")) for url in urls]

            for job in timed:
                answer = answers[job]
                our_code, their_code = (
                    {"code": scripts[job].replace("ID", repr(id))}
                    for scripts in (jobs.OURS, jobs.FASTMCP)
                )
                contenders = {
                    "ours": sampler(partial(_text, ours, "execute_python", our_code), answer),
                    "theirs": sampler(partial(_text, theirs, "execute", their_code), answer),
                }
                if job != "small":
                    contenders["bare"] = sampler(partial(_natively, bare, job), answer)
                took = await interleave(contenders, rounds, 20 if job == "small" else 1)
                work = "One small call" if job == "small" else f"50,000 rows in {job}"
                work += f" through `execute_python` ({name})"
                most = 0.25 if job == "small" else 0.4
                yield versus(work, took["ours"], "fastmcp CodeMode", took["theirs"], most)
                if "bare" in took:
                    yield versus("The same", took["ours"], "unsandboxed SDK client", took["bare"])


async def further(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    id, _ = _facts()
    loop = "for _ in range({}):\n    order = mcp.orders.get_order(order_id={!r})\norder['status']"
    with stage.listening([*stage.ORDERS, "--transport", "http"]) as (url, _):
        async with (
            stage.embedded(stage.reading("orders", url)) as cell,
            _sdk(url) as sdk,
        ):

            async def script(calls: int) -> object:
                return (await cell.execute(loop.format(calls, id))).result

            async def bare() -> object:
                return (await _value(sdk, "get_order", {"order_id": id}))["status"]

            async def ours(count: int) -> list[float]:
                one = statistics.median(await sampler(partial(script, 1), "open")(5))
                many = await sampler(partial(script, 1 + _FURTHER), "open")(count // _FURTHER)
                return [(seconds - one) / _FURTHER for seconds in many]

            took: dict[str, Timing] = await interleave(
                {"ours": ours, "bare": sampler(bare, "open")}, rounds, 2 * _FURTHER
            )
    yield versus(
        "Each further call in a script", took["ours"], "bare SDK client", took["bare"], 1.3
    )
