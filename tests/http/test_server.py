import asyncio
import contextlib
import signal
import sys

import pytest
from yarl import URL

from tests.http.answers import ok, refused
from tests.http.serving import SECRET, bearer, client, new_cell, serving, token
from tests.http.stack import HANG, shop_policy
from tests.waiting import shop_stats, until
from toolcell.http import ServeOptions, listening

SERVE = """
import asyncio, sys
from toolcell.http import ServeOptions, serve
from toolcell.service import Settings, Toolcell

async def main(policy, store, drain):
    async with Toolcell(policy, Settings(store=store)) as cell:
        options = ServeOptions(port=0, drain=float(drain))
        await serve(cell, options, lambda url: print("ready", url, flush=True))

asyncio.run(main(*sys.argv[1:]))
"""


@contextlib.asynccontextmanager
async def server_process(stack, folder, drain):
    (folder / "shop.toml").write_text(shop_policy(stack.shop))
    arguments = [folder / "shop.toml", f"sqlite:///{folder}/runs.db", str(drain)]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVE, *arguments, stdout=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(120):
            await process.stdout.readuntil(b"ready ")
            async with client((await process.stdout.readline()).decode().strip()) as http:
                yield process, http
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def stop_and_see_it_drain(process, http):
    async def unready():
        async with http.get("/readyz") as response:
            return response.status == 503

    process.send_signal(signal.SIGTERM)
    await until(unready)


async def test_sigterm_refuses_new_runs_and_lets_the_running_end(stack, tmp_path):
    async with server_process(stack, tmp_path, 100) as (process, http), http.get("/sse") as stream:
        await shop_stats(stack.cell, reset=True)
        # This call ends only once a second one joins it at the shop.
        joined = "mcp.shop.slow(seconds=50, until_running=2)['peak']"
        held = asyncio.create_task(ok(http.post("/execute", json={"code": joined})))
        await stack.until_running(1)
        await stop_and_see_it_drain(process, http)
        problem = await refused(http.post("/execute", json={"code": "1"}), 503)
        assert int(problem["headers"]["Retry-After"]) >= 1
        await ok(http.get("/healthz"))
        await stack.cell.execute(joined)
        assert (await held)["result"] == 2
        assert b"event: endpoint" in await stream.read()
        assert await process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("ended_by", ["the deadline", "a second signal"])
async def test_a_run_that_never_ends_does_not_hold_the_process(stack, tmp_path, ended_by):
    drain = 1 if ended_by == "the deadline" else 1000
    async with server_process(stack, tmp_path, drain) as (process, http):
        held = asyncio.create_task(ok(http.post("/execute", json={"code": HANG})))
        await stack.until_running(1)
        await stop_and_see_it_drain(process, http)
        if ended_by == "a second signal":
            process.send_signal(signal.SIGINT)
        assert await asyncio.wait_for(process.wait(), 30) == 0
        assert (await held)["error"]["kind"] == "interrupted"
    await stack.until_running(0)


async def test_overload_says_when_to_come_back(stack, tmp_path):
    policies = {"shop": shop_policy(stack.shop)}
    async with (
        new_cell(tmp_path, policies, max_runs=2, max_runs_per_tenant=1) as cell,
        serving(cell, secret=SECRET) as url,
        client(url) as http,
    ):

        def run(tenant):
            return http.post("/execute", json={"code": HANG}, headers=bearer(token(tenant=tenant)))

        held = []
        for tenant, next_tenant, status in (("a", "a", 429), ("b", "c", 503)):
            held.append(asyncio.create_task(ok(run(tenant))))
            await stack.until_running(len(held))
            assert int((await refused(run(next_tenant), status))["headers"]["Retry-After"]) >= 1
        await ok(http.get("/healthz"))
        for task in held:
            task.cancel()
        await asyncio.wait(held)
        await stack.until_running(0)


async def test_only_an_auditor_learns_why_a_server_is_down(tmp_path):
    table = '[servers.gone]\ncommand = ["${TOOLCELL_PYTHON}", "-c", ""]\nread = ["*"]'
    async with (
        new_cell(tmp_path, {"p": f'version = 1\nengine = "monty"\n{table}'}) as cell,
        serving(cell, secret=SECRET) as url,
        client(url) as http,
    ):
        anybody = await ok(http.get("/readyz"))
        auditor = await ok(http.get("/readyz", headers=bearer(token(scopes=["audit"]))))
    assert (anybody["status"], list(anybody["servers_down"].values())) == ("ready", ["down"])
    assert auditor["servers_down"].keys() == anybody["servers_down"].keys()
    assert auditor["servers_down"] != anybody["servers_down"]


async def test_a_port_in_use_is_an_error(stack):
    with pytest.raises(OSError, match="address already in use"):
        async with listening(stack.cell, ServeOptions(port=URL(stack.local).port)):
            pass
