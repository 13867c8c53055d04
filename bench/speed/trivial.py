"""A fresh run of `print(1)`: embedded, over HTTP, and from the command line."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from functools import partial

import aiohttp
from pydantic_monty import AsyncMonty, CollectString

from bench.speed import processes
from bench.speed.measure import Row, Sampler, interleave, sampler, versus
from toolcell import Toolcell

_READY = 0.01
_DEPENDENCIES = """
    click, jsonschema_rs, msgspec, opentelemetry.trace, platformdirs, psutil, sqlalchemy,
    sqlalchemy.dialects.sqlite, structlog, tree_sitter, tree_sitter_python, wasmtime.component
"""


async def _print_one(cell: Toolcell) -> str:
    return (await cell.execute("print(1)")).stdout


async def wasm(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    eryx = await asyncio.create_subprocess_exec(
        processes.peer_python("pyeryx", peer),
        processes.HERE / "peers/run_pyeryx.py",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def theirs(path: str, gap: float) -> Sampler:
        async def sample(count: int) -> list[float]:
            assert eryx.stdin and eryx.stdout
            eryx.stdin.write(json.dumps([path, count, gap]).encode() + b"\n")
            return json.loads(await eryx.stdout.readline())

        return sample

    async with processes.embedded() as cell:
        ours = partial(_print_one, cell)
        native = partial(processes.output_of, sys.executable)
        contenders = {
            "ours": sampler(ours, "1\n", _READY),
            "pool": theirs("pool", _READY),
            "native": sampler(partial(native, "-c", "print(1)"), "1\n"),
            "bare": sampler(partial(native, "-I", "-S", "-c", "print(1)"), "1\n"),
        }
        took = await interleave(contenders, rounds, 40)
        work = "Fresh trivial run, embedded, Wasm, instances ready"
        yield versus(work, took["ours"], "pyeryx pool", took["pool"])
        yield versus("The same", took["ours"], "starting `python`", took["native"])
        yield versus("The same", took["ours"], "starting `python -I -S`", took["bare"])

        paths = {path: theirs(path, 0) for path in ("pool", "factory")}
        took = await interleave({"ours": sampler(ours, "1\n"), **paths}, rounds, 300)
        best = min(paths, key=lambda path: took[path].mean)
        rate, their_rate = 1 / took["ours"].mean, 1 / took[best].mean
        against = f"pyeryx {best}: {their_rate:,.0f} runs/s"
        yield Row("The same back to back", f"{rate:,.0f} runs/s", against, rate / their_rate)
    await eryx.communicate(b"")


async def monty(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    async with processes.embedded('engine = "monty"') as cell, AsyncMonty() as pool:

        async def bare() -> str:
            printed = CollectString()
            async with pool.checkout() as worker:
                await worker.feed_run("print(1)", print_callback=printed)
            return printed.output

        both = {"ours": sampler(partial(_print_one, cell), "1\n"), "bare": sampler(bare, "1\n")}
        took = await interleave(both, rounds, 300)
    yield versus("Fresh trivial run, embedded, Monty", took["ours"], "bare Monty", took["bare"])


async def execute(http: aiohttp.ClientSession, code: str, **fields: object) -> object:
    """A run's printed text, or else its result or error."""
    async with http.post("/execute", json={"code": code, **fields}) as response:
        run = await response.json(content_type=None)
    return run.get("stdout") or run.get("result") or run.get("error") or run


async def http(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    with processes.served("") as (url, _):
        async with aiohttp.ClientSession(url) as client:

            async def health() -> object:
                async with client.get("/healthz") as response:
                    return await response.json()

            for pace, gap in (("5 ms apart", 0.005), ("back to back", 0)):
                contenders = {
                    engine: sampler(partial(execute, client, "print(1)", engine=name), "1\n", gap)
                    for engine, name in (("Wasm", "wasm"), ("Monty", "monty"))
                }
                took = await interleave(
                    contenders | {"health": sampler(health, {"status": "ok"}, gap)}, rounds, 100
                )
                for engine in contenders:
                    work = f"Trivial `POST /execute`, {engine}, {pace}"
                    yield versus(work, took[engine], "`GET /healthz`", took["health"])


async def command(rounds: int, peer: str | None) -> AsyncIterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        run = [sys.executable, "-m", "toolcell", "run", "-", "--store", f"sqlite:///{folder}/r.db"]
        imports = [sys.executable, "-c", f"import {' '.join(_DEPENDENCIES.split())}"]
        contenders = {
            "ours": sampler(partial(processes.output_of, *run, given=b"print(1)"), "1\n"),
            "imports": sampler(partial(processes.output_of, *imports), ""),
        }
        took = await interleave(contenders, rounds, 2)
    work = "`toolcell run` of a trivial script"
    yield versus(work, took["ours"], "importing the libraries that it uses", took["imports"])
