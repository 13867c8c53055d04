"""A caller who asks for a dry run gets one, or a refusal. It never gets a real write."""

import pytest

from tests.http.answers import ok, refused
from tests.http.serving import bearer, token
from tests.http.stack import REFUND
from tests.mcp_server.wire import ACCEPT, call

WRITE = "mcp.shop.slow_write(seconds=0)"


@pytest.mark.parametrize(
    ("query", "body", "granted", "mode"),
    [
        ("dry_run", None, "write", "dry_run"),
        ("dry_run", "write", "write", "dry_run"),
        ("write", "dry_run", "write", "dry_run"),
        ("write", "write", "dry_run", "dry_run"),
        ("dry_run", "read", "write", "read"),
        ("dry_run", None, "read", "read"),
        ("read", "dry_run", "write", "read"),
        ("write", None, "write", "write"),
    ],
)
async def test_the_narrowest_mode_applies(stack, guarded, query, body, granted, mode):
    headers = bearer(token(policy="shop", mode=granted))
    sent = guarded.post(
        f"/execute?mode={query}", json={"code": WRITE, "mode": body}, headers=headers
    )
    record = await ok(guarded.get(f"/executions/{(await ok(sent))['id']}", headers=headers))
    assert (record["request"]["mode"], record["grant"]["mode"]) == (mode, granted)
    assert stack.written() == (["slow_write"] if mode == "write" else [])


async def test_a_dry_run_from_a_header_can_be_applied(stack, http):
    headers = {"Toolcell-Mode": "dry_run"}
    plan = await ok(http.post("/execute?mode=dry_run", json={"code": WRITE}, headers=headers))
    assert (plan["calls"][0]["status"], stack.written()) == ("planned", [])
    await ok(http.post(f"/executions/{plan['id']}/apply"))
    assert stack.written() == ["slow_write"]


@pytest.mark.parametrize(
    ("query", "headers", "advice"),
    [
        ("dry_run=true", {}, "use ?mode=dry_run"),
        ("dry_run", {}, "use ?mode=dry_run"),
        ("dryRun=All", {}, "use ?mode=dry_run"),
        ("dry-run=1", {}, "use ?mode=dry_run"),
        ("", {"X-Dry-Run": "true"}, "use ?mode=dry_run"),
        ("mode=", {}, "must be 1 to 256"),
        ("mode=dry-run", {}, "must be write, read or dry_run"),
        ("", {"Toolcell-Mode": "DRY_RUN"}, "must be write, read or dry_run"),
        ("mode=dry_run&mode=write", {}, "more than once"),
        ("mode=write", {"Toolcell-Mode": "dry_run"}, "more than once"),
        ("Mode=dry_run", {}, "must be written mode="),
        ("mode[]=dry_run", {}, "must be written mode="),
        ("session=a?mode=dry_run", {}, "separate options with &"),
        ("session=a&amp;mode=dry_run", {}, "separate options with &"),
        ("engine=wasm", {}, "JSON body"),
        ("limits.writes=0", {}, "JSON body"),
        ("limits[writes]=0", {}, "JSON body"),
    ],
)
async def test_an_option_that_would_be_ignored_is_refused(stack, http, query, headers, advice):
    for sent in (
        http.post(f"/execute?{query}", json={"code": WRITE}, headers=headers),
        http.post(f"/mcp?{query}", json=call(WRITE), headers=ACCEPT | headers),
        http.get(f"/sse?{query}", headers=headers),
    ):
        assert advice in (await refused(sent, 400))["detail"]
    assert stack.written() == []


async def test_other_query_keys_and_a_mode_in_the_inputs_are_accepted(http):
    body = {"code": "inputs['mode']", "inputs": {"mode": "fast"}, "mode": "read"}
    run = await ok(http.post("/execute?api-version=1&model=x&session=dry-run-7", json=body))
    assert run["result"] == "fast"


async def test_two_modes_in_the_body_are_refused(stack, http):
    body = f'{{"mode": "dry_run", "code": "{WRITE}", "mode": "write"}}'
    sent = http.post("/execute", data=body, headers={"Content-Type": "application/json"})
    await refused(sent, 400, "mode")
    assert stack.written() == []


@pytest.mark.parametrize("query", ["mode=dry_run", "mode=read", "dry_run=1"])
async def test_an_action_on_a_run_has_no_dry_run(stack, http, query):
    paused = await ok(http.post("/execute", json={"code": REFUND}))
    plan = await ok(http.post("/execute", json={"code": WRITE, "mode": "dry_run"}))
    decisions = [{"call_id": paused["pending"][0]["call_id"], "approve": True}]
    for run, action, body in [
        (paused, "resume", {"decisions": decisions}),
        (paused, "cancel", {}),
        (plan, "apply", {}),
        (plan, "replay", {}),
    ]:
        await refused(http.post(f"/executions/{run['id']}/{action}?{query}", json=body), 400)
    record = await ok(http.get(f"/executions/{paused['id']}"))
    assert (record["result"]["status"], stack.written()) == ("paused", [])
