"""A misbehaving MCP server fails its own calls and nothing else, and its text stays text."""

import asyncio
import contextlib
import logging
import logging.handlers

import msgspec

from tests.fuzz.generators import servers
from tests.fuzz.oracles import runs, text
from tests.fuzz.rig import Rig
from tests.servers import rogue
from toolcell import Request
from toolcell.limits import Limits, lower_limits
from toolcell.service import render

_ENV = {"TOKEN": servers.SECRET}
_LIMITS = {"tool_result": "256KiB", "rows": 2000, "output": 4096, "memory": "64MiB"}
_SAY = """
if inputs["paged"]:
    value = list(paginate(mcp.rogue.say, frames=inputs["frames"]))
else:
    value = mcp.rogue.say(frames=inputs["frames"])
print(str(value)[:500])
value["missing"]
"""
_CALL_EACH = """
for name, arguments in inputs["calls"]:
    print(name, search_tools(name)[:200])
    try:
        print(describe_tool("w." + name)[:200])
        call_tool("w." + name, arguments)
    except ToolError as error:
        print(str(error)[:200])
call_tool("w." + name, arguments)
"""


@contextlib.contextmanager
def _checked_log():
    kept = logging.handlers.BufferingHandler(10**6)
    logging.getLogger().addHandler(kept)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(kept)
    lines = [record.getMessage() for record in kept.buffer if not record.exc_info]
    text.check_log(lines)
    assert servers.SECRET not in "".join(lines), "secret: a credential is in the log"


async def _check_run(rig, cell, request):
    result = await cell.execute(request)
    rig.campaign.saw(runs.outcome(result))
    runs.check_host(result)
    runs.check_limits(result, lower_limits(Limits(), request.limits))
    text.check_terminal(result)
    shown = msgspec.json.encode([result, render(result)]).decode()
    assert servers.SECRET not in shown, "secret: a credential is in the result"


async def _recovers(cell, engine):
    """Waits for as long as a case may take: a broken connection is remade after a pause."""
    request = Request(code="mcp.rogue.ok()", engine=engine, limits={"timeout": 10})
    while (await cell.execute(request)).result != "ok":  # noqa: ASYNC110
        await asyncio.sleep(0.02)


def fuzz_replies(campaign):
    with Rig(campaign) as rig:
        cells = {}
        for kind in rogue.KINDS:
            key = "env" if kind == "stdio" else "headers"
            table = (
                rig.enter(rogue.serving(kind, tools=("ok", "say")))
                + key
                + ' = { Token = "${TOKEN}" }\n'
            )
            cells[kind] = rig.enter(rig.cell(table, env=_ENV, store=f"{kind}.db"))

        async def check(case):
            request = Request(
                code=_SAY,
                engine=case.engine,
                inputs={"frames": case.frames, "paged": case.paged},
                limits=_LIMITS | {"timeout": 2 if case.answers else 0.1},
            )
            with _checked_log():
                await _check_run(rig, cells[case.kind], request)
                with rig.uncounted():
                    await _recovers(cells[case.kind], case.engine)

        rig.explore(servers.replies(), check)


def fuzz_listings(campaign):
    with Rig(campaign) as rig:
        witness = rig.witness
        table = witness.table("w") + 'read = ["*"]\nheaders = { Token = "${TOKEN}" }\n'

        async def check(case):
            witness.tools = case.tools
            calls = [
                (tool["name"], dict.fromkeys(tool["inputSchema"]["properties"], case.value))
                for tool in case.tools
            ]
            request = Request(
                code=_CALL_EACH, engine=case.engine, inputs={"calls": calls}, limits=_LIMITS
            )
            with _checked_log():
                async with rig.cell(table, env=_ENV) as cell:
                    catalog = await cell.catalog()
                    await _check_run(rig, cell, request)
            text.check_stubs(catalog.stubs())
            prompts = [catalog.instructions(), catalog.reference(50), catalog.search("a injected")]
            prompts += [catalog.describe(f"w.{tool.name}") for tool in catalog.tools]
            for prompt in prompts:
                text.check_prompt(prompt)
                assert servers.SECRET not in prompt, "secret: a credential is in the prompt"
            heard = witness.log.pop(None, [])
            text.check_headers(heard)
            campaign.saw("reached the server" if heard else "refused before the server")

        rig.explore(servers.listings, check)
