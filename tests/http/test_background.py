"""`Prefer: respond-async` and `?wait=`."""

import pytest

from tests.http.answers import ok, refused
from tests.http.serving import client, token
from tests.http.stack import HANG, REFUND

ASYNC = {"Prefer": "respond-async"}


async def accepted(http, code, headers=ASYNC):
    async with http.post("/execute", json={"code": code}, headers=headers) as response:
        assert response.status == 202, await response.text()
        return await response.json(), response.headers["Location"]


async def test_a_background_run_outlives_its_connection(stack, http):
    async with client(stack.local) as first:
        run, location = await accepted(first, "mcp.shop.slow(0.3, 'late')['value']")
    assert (run["status"], location) == ("running", f"/executions/{run['id']}")
    assert (await ok(http.get(f"{location}?wait=60")))["result"]["result"] == "late"


async def test_a_wait_that_runs_out_gives_the_running_record(stack, http):
    run, location = await accepted(http, HANG)
    assert (await stack.cell.store.get(run["id"], tenant=None)).result.status == "running"
    assert (await ok(http.get(f"{location}?wait=0.05")))["result"]["status"] == "running"
    assert (await ok(http.post(f"{location}/cancel")))["error"]["kind"] == "cancelled"


async def test_a_wait_ends_when_the_run_pauses(http):
    _, location = await accepted(http, f"mcp.shop.slow(0.1)\n{REFUND}")
    assert (await ok(http.get(f"{location}?wait=60")))["result"]["status"] == "paused"


async def test_a_run_that_ends_within_the_preferred_wait_is_answered_whole(http):
    sent = http.post("/execute", json={"code": "42"}, headers={"Prefer": "Respond-Async, wait=60"})
    assert (await ok(sent))["result"] == 42


async def test_a_retry_with_the_same_key_gets_the_same_run(http):
    headers = ASYNC | {"Idempotency-Key": "background"}
    (first, location), (second, _) = [await accepted(http, HANG, headers) for _ in range(2)]
    assert first["id"] == second["id"]
    await ok(http.post(f"{location}/cancel"))


async def test_a_refusal_is_not_deferred(http):
    await refused(http.post("/execute", json={"skill": "none"}, headers=ASYNC), 400, "skill")


@pytest.mark.parametrize("wait", ["-1", "301", "soon", "nan"])
async def test_a_bad_wait_is_refused(http, wait):
    await refused(http.get(f"/executions/ex_{'0' * 32}?wait={wait}"), 400, "wait")


async def test_another_tenant_cannot_wait_on_a_run(stack):
    grants = (token(tenant=tenant, policy="shop") for tenant in "ab")
    async with (
        client(stack.guarded, next(grants)) as own,
        client(stack.guarded, next(grants)) as other,
    ):
        _, location = await accepted(own, HANG)
        await refused(other.get(f"{location}?wait=60"), 404)
        await ok(own.post(f"{location}/cancel"))
