"""Under a generated policy, the service does exactly what a small model of the rules expects."""

import tomli_w

from tests.fuzz.generators import policies
from tests.fuzz.oracles.rules import Expected, Rules
from tests.fuzz.oracles.runs import outcome
from tests.fuzz.rig import Rig
from tests.fuzz.witness import tool
from toolcell import Request
from toolcell.contract import Grant, Refused

# The names come from the inputs, so that the broker has to refuse them and no static check does.
_SCRIPT = """
for server, name, arguments, spelling in inputs["calls"]:
    try:
        if spelling == "exact":
            call_tool(server + "." + name, arguments)
        else:
            getattr(getattr(mcp, server), name)(**arguments)
    except ToolDenied:
        pass
"""


def _table(table):
    spelled = {key: table[key] for key in ("approval", "max_calls") if key in table}
    if "quota" in table:
        spelled["quota"] = f"{table['quota']}/week"
    if "maximum" in table:
        spelled["arguments"] = {"n": {"type": "integer", "maximum": table["maximum"]}}
    if "bind" in table:
        spelled["bind_arguments"] = {"owner": "tenant"}
    return spelled


def _toml(case, origin):
    servers = {
        name: server
        | {"url": f"{origin}/{name}/mcp"}
        | {"tools": {glob: _table(table) for glob, table in server["tools"].items()}}
        for name, server in case.servers.items()
    }
    flows = [
        {"from": ".".join(source), "to": ".".join(target), "action": action}
        for source, target, action in case.flows
    ]
    return tomli_w.dumps({"flows": flows, "limits": policies.CEILINGS, "servers": servers})


async def _observe(cell, witness, ask):
    request = Request(
        code=_SCRIPT,
        inputs={"calls": ask.calls},
        engine=ask.engine,
        mode=ask.mode,
        limits=ask.limits,
        session=ask.session,
    )
    try:
        result = await cell.execute(request, grant=Grant(**ask.grant))
        ending, statuses = outcome(result), [call.status for call in result.calls]
    except Refused as refusal:
        ending, statuses = refusal.status, []
    return Expected(ending, statuses, [heard[:3] for heard in witness.log.pop(None, [])])


def fuzz(campaign):
    with Rig(campaign) as rig:
        rig.witness.tools = [tool(name, "n", "owner") for name in policies.TOOLS]

        async def check(case):
            rules = Rules(case.servers, case.flows)
            async with rig.cell(_toml(case, rig.witness.origin), name=rig.label()) as cell:
                for ask in case.asks:
                    seen, expected = await _observe(cell, rig.witness, ask), rules.expect(ask)
                    assert seen == expected, f"policy: got {seen[:2]}, not {expected[:2]}\n{seen}"
                    for status in (f"run {seen.ending}", *seen.statuses):
                        campaign.saw(status)

        rig.explore(policies.cases(), check)
