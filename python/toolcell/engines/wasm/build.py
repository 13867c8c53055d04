"""Builds the runtime: snapshots the guest with componentize-py, then compiles it."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from wasmtime import wat2wasm
from wasmtime.component import Component

from toolcell.engines.base import RUNTIMES, EngineUnavailable
from toolcell.engines.wasm.settings import new_engine

_COMPONENTIZE = "import sys, componentize_py; sys.exit(componentize_py.script())"
_EXTENSION = ".cpython-314-wasm32-wasi.so"


def _snapshot(folder: Path) -> Path:
    guest, wasm = folder / "guest", folder / "guest.wasm"
    copy = {"ignore": shutil.ignore_patterns("__pycache__"), "copy_function": shutil.copyfile}
    shutil.copytree(RUNTIMES / "wasm", guest, **copy)  # type: ignore[arg-type]
    guest.chmod(0o700)
    for text in guest.glob("*.wat"):
        text.with_suffix(_EXTENSION).write_bytes(wat2wasm(text.read_bytes()))
    tzdata = importlib.util.find_spec("tzdata")
    assert tzdata is not None and tzdata.origin is not None
    shutil.copytree(Path(tzdata.origin).parent, guest / "tzdata", **copy)  # type: ignore[arg-type]
    # componentize-py also reads the virtual environment, so it is given an empty one.
    (folder / "lib/python3/site-packages").mkdir(parents=True)
    command = [sys.executable, "-c", _COMPONENTIZE, "-d", str(guest / "guest.wit"), "-w", "guest"]
    command += ["componentize", "-p", str(guest), "_cell_app", "-o", str(wasm)]
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "VIRTUAL_ENV": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise EngineUnavailable(f"componentize-py failed:\n{done.stderr[-3000:]}")
    return wasm


def build(*, portable: bool) -> tuple[bytearray, str]:
    """Native code, and the digest of the snapshot. Raises EngineUnavailable."""
    engine = new_engine(portable=portable)
    console = Console(stderr=True)
    console.print("Building the Wasm runtime. This takes about a minute, and is cached.")
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with (
        Progress(*columns, console=console, redirect_stdout=False) as progress,
        tempfile.TemporaryDirectory(prefix="toolcell-build-") as folder,
    ):
        step = progress.add_task("1/2 Snapshot CPython and its library", total=1)
        wasm = _snapshot(Path(folder))
        progress.advance(step)
        step = progress.add_task("2/2 Compile it to native code", total=1)
        native = Component.from_file(engine, wasm).serialize()
        progress.advance(step)
        return native, hashlib.sha256(wasm.read_bytes()).hexdigest()[:16]
