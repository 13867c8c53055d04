"""Replaces what needs an operating system: streams, entropy, threads and exit."""

import builtins
import io
import os
import random
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_CHUNK = 16_384
_print = print


class _Pipe(io.BufferedIOBase):
    send: Callable[[str], object] = staticmethod(len)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        text = str(data, "utf-8", "replace")
        for start in range(0, len(text), _CHUNK):
            self.send(text[start : start + _CHUNK])
        return len(data)


_out, _err = _Pipe(), _Pipe()


def print(*values: object, file: Any = None, flush: bool = False, **style: Any) -> None:
    """Output is unbuffered so that a trap loses none. This makes a `print` one write, not many."""
    line = io.StringIO()
    _print(*values, file=line, **style)
    (sys.stdout if file is None else file).write(line.getvalue())


def _submit(self: ThreadPoolExecutor, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(fn(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


class _Entropy:
    seed = 0
    source: random.Random | None = None

    def urandom(self, size: int, /) -> bytes:
        # Separate from `random`, so that a script's own `random.seed()` does not repeat its UUIDs.
        self.source = self.source or random.Random(f"urandom {self.seed}")
        return self.source.randbytes(size)


_entropy = _Entropy()


def install() -> None:
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BytesIO(), "utf-8")
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = [
        io.TextIOWrapper(pipe, "utf-8", "backslashreplace", write_through=True)
        for pipe in (_out, _err)
    ]
    builtins.print = print
    builtins.exit = builtins.quit = sys.exit
    os.urandom = random._urandom = _entropy.urandom
    ThreadPoolExecutor.submit = _submit


def connect(stdout: Callable[[str], None], stderr: Callable[[str], None]) -> None:
    _out.send, _err.send = stdout, stderr


def seed(value: int) -> None:
    _entropy.seed = value
    random.seed(value)
