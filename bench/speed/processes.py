"""The processes that a benchmark runs against, all on loopback."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

import psutil

from tests.processes import script_workers
from tests.servers.launch import free_port, wait_for_port
from toolcell import Settings, Toolcell, parse_policy

HERE = Path(__file__).parent
OUT = HERE.parent / "out"
ORDERS = [sys.executable, "-m", "toolcell.demo.orders"]
ORDERS_FILE = HERE.parents[1] / "python/toolcell/demo/orders.py"

_PEERS = {"fastmcp": "fastmcp[code-mode]==4.2.10", "pyeryx": "pyeryx==0.11.0"}


def _newer_python(given: str | None) -> str:
    """pyeryx has no build for 3.11."""
    python = given or (
        sys.executable if sys.version_info >= (3, 12) else shutil.which("python3.13")
    )
    if python is None or subprocess.run([python, "-V"], capture_output=True).returncode:
        raise SystemExit("pyeryx needs Python 3.13: name one with --peer-python")
    return python


def peer_python(name: str, given: str | None) -> str:
    """The Python of a peer's own environment, which is made on first use."""
    folder = OUT / "peers" / name
    python, done = str(folder / "bin/python"), folder / _PEERS[name]
    if not done.exists():
        base = _newer_python(given) if name == "pyeryx" else sys.executable
        print(f"Installing {_PEERS[name]}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", _PEERS[name]], check=True)
        done.touch()
    return python


@contextlib.contextmanager
def listening(command: Sequence[str | Path]) -> Iterator[tuple[str, int]]:
    """Start `command --port N`, and give its URL and pid. Its log goes to a file."""
    port = free_port()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            wait_for_port(port, process)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()
            process.wait()


@contextlib.contextmanager
def served(policy: str, *options: str, python: str = sys.executable) -> Iterator[tuple[str, int]]:
    """`toolcell serve` as it comes: with its log, its metrics and its SQLite store."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "bench.toml")).write_text(policy)
        command = [python, "-m", "toolcell", "serve", "--policy", str(path), *options]
        with listening([*command, "--store", f"sqlite:///{folder}/runs.db"]) as where:
            yield where


@contextlib.asynccontextmanager
async def embedded(policy: str = "") -> AsyncIterator[Toolcell]:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(store=f"sqlite:///{folder}/runs.db")
        async with Toolcell(parse_policy(policy), settings) as cell:
            yield cell


def with_workers(pid: int | None = None) -> list[psutil.Process]:
    """A service's process, and those that run its scripts."""
    return [psutil.Process(pid), *script_workers(of=pid)]


async def output_of(*command: str | Path, given: bytes = b"") -> str:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    return (await process.communicate(given))[0].decode()


def reading(server: str, url: str) -> str:
    """A policy's table that allows every tool of a server as a read."""
    return f'[servers.{server}]\nurl = "{url}/mcp"\nread = ["*"]\n'
