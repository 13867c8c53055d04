import asyncio
import contextlib

from tests.http.answers import ok, refused
from tests.http.serving import bearer, token
from tests.http.stack import HANG, REFUND, SESSION_SEEN


def grant(subject="agent", scope="execute", tenant="acme", **more):
    return bearer(token(subject, scopes=[scope], tenant=tenant, policy="shop", **more))


def approving(run, approve=True, **more):
    calls = [call["call_id"] for call in run["pending"]]
    return {"decisions": [{"call_id": call, "approve": approve, **more} for call in calls]}


async def test_a_script_calls_a_tool_and_leaves_a_record(http):
    body = {"code": "print('sum')\nmcp.shop.add(inputs['n'], 1)", "inputs": {"n": 2**62}}
    run = await ok(http.post("/execute", json=body))
    assert (run["status"], run["stdout"], run["result"]) == ("ok", "sum\n", 2**62 + 1)
    assert (run["error"], run["pending"], run["usage"]["tool_calls"]) == (None, [], 1)
    record = await ok(http.get(f"/executions/{run['id']}"))
    assert record["request"]["code"] == body["code"]
    replayed = await ok(http.post(f"/executions/{run['id']}/replay"))
    assert (replayed["stdout"], replayed["result"]) == (run["stdout"], run["result"])


async def test_a_run_that_fails_is_still_a_200(http):
    run = await ok(http.post("/execute", json={"code": "print('a')\n1 / 0"}))
    assert (run["status"], run["stdout"], run["error"]["line"]) == ("error", "a\n", 2)


async def test_a_session_in_a_header_is_not_ignored(http):
    headers = {"Toolcell-Session": "s1"}
    run = await ok(http.post("/execute", json={"code": SESSION_SEEN}, headers=headers))
    assert run["stdout"] == "s1\n"
    sent = http.post("/execute", json={"code": "1", "session": "s2"}, headers=headers)
    await refused(sent, 400, "session")


async def test_a_write_waits_for_an_approver_of_the_same_tenant(stack, guarded):
    run = await ok(guarded.post("/execute", json={"code": REFUND}, headers=grant()))
    assert run["status"] == "paused"
    path, body = f"/executions/{run['id']}/resume", approving(run)
    await refused(guarded.post(path, json=body, headers=grant()), 403)
    await refused(guarded.post(path, json=body, headers=grant("lead", "approve", "other")), 404)
    await refused(guarded.post(path, json={}, headers=grant("lead", "approve")), 400, "decisions")
    assert stack.written() == []
    done = await ok(guarded.post(path, json=body, headers=grant("lead", "approve")))
    assert (done["status"], done["result"]) == ("ok", 5)
    await refused(guarded.post(path, json=body, headers=grant("lead", "approve")), 409)
    assert stack.written() == ["refund"]


async def test_a_refusal_carries_the_reason_to_the_script(stack, http):
    run = await ok(http.post("/execute", json={"code": REFUND}))
    body = approving(run, False, reason="already refunded")
    done = await ok(http.post(f"/executions/{run['id']}/resume", json=body))
    assert "already refunded" in done["error"]["message"]
    assert stack.written() == []


async def test_a_dry_run_is_applied_once(stack, http):
    plan = await ok(http.post("/execute", json={"code": REFUND[:-10], "mode": "dry_run"}))
    assert ([call["status"] for call in plan["calls"]], stack.written()) == (["planned"], [])
    path = f"/executions/{plan['id']}/apply"
    await refused(http.post(path, json={"only": ["c1"]}), 400, "only")
    assert (await ok(http.post(path, json={})))["status"] == "ok"
    await refused(http.post(path), 409)
    assert stack.written() == ["refund"]


async def test_a_paused_run_is_cancelled_by_its_subject_and_not_by_another(guarded):
    run = await ok(guarded.post("/execute", json={"code": REFUND}, headers=grant()))
    path = f"/executions/{run['id']}/cancel"
    await refused(guarded.post(path, headers=grant("another")), 404)
    assert (await ok(guarded.post(path, headers=grant())))["error"]["kind"] == "cancelled"


async def test_records_are_paged_filtered_and_kept_to_their_tenant(guarded):
    body, auditor = {"code": "1", "session": "paged"}, grant("auditor", "audit")
    ids = [(await ok(guarded.post("/execute", json=body, headers=grant())))["id"] for _ in range(3)]
    query = {"session": "paged", "limit": "2", "wrote": "false", "since": "2020-01-01T00:00:00Z"}
    first = await ok(guarded.get("/executions", params=query | {"status": ""}, headers=auditor))
    query["cursor"] = first["next_cursor"]
    second = await ok(guarded.get("/executions", params=query, headers=auditor))
    assert sorted(line["id"] for line in first["executions"] + second["executions"]) == sorted(ids)
    assert (len(first["executions"]), second["next_cursor"]) == (2, None)
    for tenant in ("other", None):
        stranger = grant("auditor", "audit", tenant)
        listing = await ok(guarded.get("/executions?session=paged", headers=stranger))
        assert listing["executions"] == []
        await refused(guarded.get(f"/executions/{ids[0]}", headers=stranger), 404)


async def test_a_grant_only_narrows(stack, guarded):
    await refused(
        guarded.post("/execute", json={"code": "1", "policy": "bare"}, headers=grant()), 403
    )
    run = await ok(guarded.post("/execute", json={"code": REFUND}, headers=grant(mode="read")))
    assert (run["error"]["kind"], stack.written()) == ("denied", [])


async def test_an_idempotency_key_runs_once(stack, http):
    body, headers = {"code": "mcp.shop.slow_write(seconds=0.2)"}, {"Idempotency-Key": "once"}

    async def status():
        async with http.post("/execute", json=body, headers=headers) as response:
            return response.status

    assert {200} <= set(await asyncio.gather(status(), status(), status())) <= {200, 409}
    assert (await ok(http.post("/execute", json=body, headers=headers)))["result"] == "written"
    async with http.post("/execute", json={"code": "2"}, headers=headers) as response:
        assert response.status == 422
    assert stack.written() == ["slow_write"]
    long = {"Idempotency-Key": "k" * 257}
    await refused(http.post("/execute", json=body, headers=long), 400, "Idempotency-Key")


async def test_hanging_up_cancels_the_run_and_its_read(stack, http):
    sent = asyncio.create_task(ok(http.post("/execute", json={"code": HANG})))
    await stack.until_running(1)
    sent.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await sent
    await stack.until_running(0)
