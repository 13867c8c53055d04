"""A server whose database goes away or fills up, and one that is told to stop under load."""

import asyncio
import contextlib
import itertools
import signal

import aiohttp
import psutil
import pytest

from tests.databases import outage
from tests.faults.books import RULES, audit, kind_of, statuses
from tests.faults.server import Server
from tests.waiting import until

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def no_room(server):
    """The kernel refuses the server's writes to any file, its log included, as on a full disk."""
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1, usual[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("fault", [pytest.param("down", marks=pytest.mark.postgres), "full"])
async def test_the_store_fails_under_a_write(request, shop, tmp_path, fault):
    options = {"store": request.getfixturevalue("postgres_url")} if fault == "down" else {}
    async with Server(tmp_path, shop.toml(extra=RULES), lease="60s", **options) as server:
        paused = await server.run("refund('o1', 5)")
        code = "slow_write(2)\nsend_email('never')"
        caught = asyncio.create_task(server.run(code, key="caught"))
        await until(shop.writes)

        with outage(server.store) if fault == "down" else no_room(server):
            read = await server.run("add(1, 2)")
            assert read["result"] == 3
            for result in (await caught, await server.run("send_email('refused')")):
                assert kind_of(result) == "denied"
                assert "the store is unavailable" in result["error"]["message"]
            unkept = await server.run("refund('o2', 5)")
            assert "store is unavailable" in unkept["error"]["message"]
            for answer in (await server.approve(paused), await server.submit("1", key="k")):
                assert (answer.status, "Retry-After" in answer.headers) == (503, True)
            assert "store" in (await server.get("/readyz")).json()["problems"]
            assert (await server.get("/healthz")).status == 200

        await server.ready()
        assert (await server.approve(paused)).ok()["status"] == "ok"
        assert (await server.run(code, key="caught"))["id"] == caught.result()["id"]
        # Another process must find them too, so they are in the database and not only in memory.
        await server.runs()
        await server.restart()
        assert statuses(await server.record(caught.result())) == ["ok"]
        assert (await server.record(read))["result"]["result"] == 3
        assert await audit(server, shop) == 2


async def test_sigterm_under_load(shop, store_url, tmp_path):
    numbers, results = itertools.count(), []

    async def caller(server, engine):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            for n in numbers:
                code = f"slow_write(0.05, '{n}')" if n % 2 else f"add({n}, 1)"
                answer = await server.submit(code, engine=engine)
                if answer.status == 503:
                    return answer.json()["detail"]
                results.append(answer.ok())

    async with Server(tmp_path, shop.toml(extra=RULES), store=store_url, drain="4s") as server:
        stuck = asyncio.create_task(server.run("slow_write(50, 'stuck')"))
        endless = asyncio.create_task(server.run("await asyncio.sleep(50)", engine="monty"))
        callers = asyncio.gather(*(caller(server, engine) for engine in ("wasm", "monty") * 6))
        await until(lambda: len(results) > 60, 60)
        workers = server.children()
        server.process.send_signal(signal.SIGTERM)

        assert set(await callers) == {"the service is shutting down"}
        assert {result["status"] for result in results} == {"ok"}
        assert kind_of(await stuck) == kind_of(await endless) == "interrupted"
        assert await asyncio.wait_for(server.process.wait(), 30) == 0
        assert workers
        await until(lambda: not any(map(is_alive, workers)))
        assert server.logged("error") == []

        await server.restart()
        kept = {run["id"]: run["status"] for run in await server.runs()}
        assert len(kept) == len(results) + 2
        assert {kept[result["id"]] for result in results} == {"ok"}
        assert statuses(await server.record(stuck.result())) == ["unknown"]
        assert await audit(server, shop) == 1 + sum(one["usage"]["writes"] for one in results)


async def test_a_killed_servers_monty_workers_end(shop, tmp_path):
    """An idle one ends at once, and a busy one when its fuel runs out."""
    async with Server(tmp_path, 'engine = "monty"\n' + shop.toml(extra=RULES)) as server:
        await asyncio.gather(*(server.run("await asyncio.sleep(0.5)") for _ in range(3)))
        code = "send_email('a')\nwhile True: pass"
        busy = asyncio.create_task(server.run(code, limits={"fuel": 5_000_000_000}))
        await until(shop.writes)
        workers = server.children()
        server.process.kill()
        with pytest.raises(aiohttp.ClientError):
            await busy
        try:
            assert len(workers) >= 2
            await until(lambda: not any(map(is_alive, workers)), 120)
        finally:
            for worker in filter(is_alive, workers):
                worker.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
