"""The policy holds before a script runs, and again at each call."""

import pytest

from tests.servers.launch import Shop
from toolcell import Grant, Request

NO_APPROVAL = '[servers.shop.tools."*"]\napproval = false\n'


@pytest.fixture
async def narrow(make_cell, shop):
    tools = shop.toml(read=["add", "tick"], write=["refund"], extra=NO_APPROVAL)
    return await make_cell('imports = ["json"]\n' + tools)


@pytest.mark.parametrize(
    ("line", "mode"),
    [
        ("import subprocess", "write"),
        ("from socket import socket", "write"),
        ("import re", "write"),
        ("mcp.shop.send_email('a')", "write"),
        ("send_email('a')", "write"),
        ("call_tool('other.tool')", "write"),
        ("mcp.shop.refund('a', 1)", "read"),
        ("refund('a', 1)", "read"),
    ],
)
async def test_the_obvious_is_refused_before_any_call(narrow, engine, line, mode):
    code = f"print(tick())\n{line}"
    result = await narrow.execute(Request(code=code, mode=mode, engine=engine))
    assert (result.error.kind, result.error.line) == ("denied", 2)
    assert (result.stdout, result.calls) == ("", [])


@pytest.mark.parametrize(("name", "mode"), [("send_email", "write"), ("refund", "read")])
async def test_a_computed_name_is_refused_at_the_call(narrow, shop, engine, name, mode):
    code = """
name = inputs['name']
arguments = {'order_id': 'a', 'amount': 1}
try:
    getattr(mcp.shop, name)(**arguments)
except ToolDenied:
    print('denied')
call_tool('shop.' + name, arguments)
"""
    request = Request(code=code, mode=mode, engine=engine, inputs={"name": name})
    result = await narrow.execute(request)
    assert (result.stdout, result.error.kind, result.error.line) == ("denied\n", "denied", 8)
    assert [(call.tool, call.status) for call in result.calls] == [(name, "denied")] * 2
    assert shop.writes() == []


@pytest.mark.parametrize("granted", ["read", "dry_run"])
async def test_a_request_cannot_widen_its_grant(narrow, shop, granted):
    result = await narrow.execute(
        Request(code="refund('a', 1)", mode="write"), grant=Grant(mode=granted)
    )
    assert "ok" not in [call.status for call in result.calls]
    assert shop.writes() == []


TRY_EACH = """
for amount in inputs['amounts']:
    try:
        refund('a', amount)
    except ToolDenied as error:
        print(error)
"""


def refunds(shop, rule):
    return shop.toml(extra=f"[servers.shop.tools.refund]\napproval = false\n{rule}")


def amounts(shop):
    return [write["arguments"]["amount"] for write in shop.writes()]


@pytest.mark.parametrize(
    ("rule", "sent", "named"),
    [
        ('arguments = { amount = { type = "number", maximum = 500 } }', [1, 2], "amount"),
        ("max_calls = 2", [1, 900], "max_calls"),
        ('quota = "2/day"', [1, 900], "quota"),
    ],
)
async def test_a_refusal_names_its_rule(make_cell, shop, rule, sent, named):
    cell = await make_cell(refunds(shop, rule))
    result = await cell.execute(Request(code=TRY_EACH, inputs={"amounts": [1, 900, 2]}))
    assert amounts(shop) == sent
    assert named in result.stdout


@pytest.mark.parametrize("rule", ["max_calls = 3", 'quota = "3/day"'])
async def test_gathered_calls_cannot_race_past_a_count(make_cell, shop, rule):
    cell = await make_cell(refunds(shop, rule))
    await cell.execute(
        "await asyncio.gather(*[refund('a', 1) for _ in range(9)], return_exceptions=True)"
    )
    assert len(shop.writes()) == 3


async def test_a_quota_spans_runs_but_not_tenants(make_cell, shop, store_url):
    cell = await make_cell(refunds(shop, 'quota = "1/day"'), store=store_url)
    results = [await cell.execute("refund('a', 1)", grant=Grant(tenant=t)) for t in "aab"]
    assert [result.status for result in results] == ["ok", "error", "ok"]


BOUND = """
bind_headers = { "X-Session" = "session" }
[servers.shop.tools.whoami]
bind_arguments = { tenant_id = "tenant" }
"""


async def test_the_host_sets_bound_values(make_cell, shop):
    cell = await make_cell(shop.toml(extra=BOUND))

    def ask(code, tenant):
        return cell.execute(Request(code=code, session="s1"), grant=Grant(tenant=tenant))

    one, other = [(await ask("whoami()", tenant)).result for tenant in ("acme", "zeta")]
    assert (one["tenant_id"], other["tenant_id"]) == ("acme", "zeta")
    assert one["headers"]["x-session"] != other["headers"]["x-session"]
    assert (await ask("whoami(tenant_id='zeta')", "acme")).error.kind == "denied"
    assert (await ask("whoami()", None)).error.kind == "denied"


def flow(shop, action):
    rule = f'[[flows]]\nfrom = "shop.get_order"\nto = "shop.send_*"\naction = "{action}"'
    return shop.toml(extra=NO_APPROVAL + rule)


async def test_a_flow_holds_across_the_runs_of_a_session(make_cell, shop, store_url):
    cell = await make_cell(flow(shop, "deny"), store=store_url)

    async def status(code, session):
        return (await cell.execute(Request(code=code, session=session))).status

    assert await status("send_email('a')\nget_order('1')", "s") == "ok"
    assert await status("send_email('a')", "s") == "error"
    assert await status("send_email('a')", "other") == "ok"
    assert await status("get_order('1')\nsend_email('a')", None) == "error"
    assert len(shop.writes()) == 2


async def test_get_run_is_no_way_round_a_flow(make_cell, shop):
    cell = await make_cell(flow(shop, "approve"))
    earlier = await cell.execute("get_order('1')")
    earlier = await cell.execute(f"get_run('{earlier.id}')['result']")
    result = await cell.execute(f"send_email('a', str(get_run('{earlier.id}')['result']))")
    assert (result.status, shop.writes()) == ("paused", [])


async def test_a_server_that_is_down_fails_only_its_own_calls(make_cell, shop, engine, tmp_path):
    down = Shop(tmp_path, "http")
    cell = await make_cell(shop.toml(read=["add"], write=[]) + down.toml("depot", read=["tick"]))
    for call in ("mcp.depot.tick()", "tick()"):
        result = await cell.execute(Request(code=f"print(add(1, 2))\n{call}", engine=engine))
        assert (result.stdout, result.error.kind) == ("3\n", "tool")
        assert "depot" in result.error.message


async def test_a_skill_runs_under_the_same_policy(make_cell, shop, engine, tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/pay.py").write_text(
        'def pay(amount: int = 1) -> int:\n    """Refund."""\n'
        "    refund('a', amount)\n    return add(amount, 1)\n"
    )
    cell = await make_cell('skills = "skills"\n' + shop.toml(extra=NO_APPROVAL))
    for request in ({"skill": "pay", "inputs": {"amount": 2}}, {"code": "skills.pay(2)"}):
        assert (await cell.execute(Request(**request, engine=engine))).result == 3
        denied = await cell.execute(Request(**request, engine=engine, mode="read"))
        assert denied.error.kind == "denied"
    assert amounts(shop) == [2, 2]
