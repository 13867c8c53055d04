"""Start the shop server (shop.py) for a test.

    with Shop(folder, "http") as shop:          # blocks until it listens, on a free loopback port
        policy = "version = 1\\n" + shop.toml()  # [servers.shop], with every tool allowed
        shop.url, shop.command                  # to write that table by hand
        shop.writes()                           # [{tool, arguments, meta, headers}, ...]
        shop.clear()                            # empty that log
        shop.kill(); shop.start()               # or shop.restart(); the port stays the same

Kinds: `http` (2026 protocol), `http-legacy` (stateful, 2025), `http-stateless` (2025), `sse`,
`stdio` and `stdio-legacy`. The client starts a stdio server, so there `start` and `kill` do
nothing: call the `crash` tool instead.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

KINDS = ("stdio", "stdio-legacy", "http", "http-legacy", "http-stateless", "sse")
WRITES = ("refund", "send_email", "slow_write", "failing_write", "crash")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen, timeout: float = 90) -> None:
    """Return once `process` listens on this loopback port."""
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    process.kill()
    raise RuntimeError(f"{process.args} did not listen; exit status {process.wait()}")


class Shop:
    def __init__(self, folder: Path, kind: str = "http") -> None:
        assert kind in KINDS
        self.kind = kind
        self.stdio = kind.startswith("stdio")
        self.port = free_port()
        self.log = folder / f"shop-{self.port}.jsonl"
        path = "sse" if kind == "sse" else "mcp"
        self.url = None if self.stdio else f"http://127.0.0.1:{self.port}/{path}"
        self.command = [sys.executable, str(Path(__file__).with_name("shop.py"))]
        self.command += ["--kind", kind, "--port", str(self.port), "--log", str(self.log)]
        self.process: subprocess.Popen | None = None
        self.clear()

    def toml(
        self,
        name: str = "shop",
        *,
        read: Sequence[str] = ("*",),
        write: Sequence[str] = WRITES,
        extra: str = "",
    ) -> str:
        """This server's table in a policy. `extra` is more TOML, placed at its end."""
        keys = {"command": self.command} if self.stdio else {"url": self.url}
        if self.kind == "sse":
            keys["transport"] = "sse"
        if self.kind in ("sse", "stdio-legacy"):
            keys["protocol"] = "legacy"
        keys |= {"read": list(read), "write": list(write)}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        return "\n".join([f"[servers.{name}]", *lines, extra, ""])

    def writes(self) -> list[dict[str, Any]]:
        """Every write that reached the server, oldest first."""
        return [json.loads(line) for line in self.log.read_text("utf-8").split("\n")[:-1]]

    def clear(self) -> None:
        self.log.write_text("")

    def start(self) -> None:
        if not self.stdio:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL)
            wait_for_port(self.port, self.process)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self) -> None:
        self.kill()
        self.start()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self.kill()
