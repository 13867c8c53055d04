"""Keeps the built runtime on disk. The file is native code, so only its owner may write there."""

import hashlib
import importlib.metadata
import os
import platform
import stat
import zlib
from pathlib import Path

import platformdirs
from wasmtime import Engine, WasmtimeError
from wasmtime.component import Component

from toolcell.engines.base import RUNTIMES, EngineUnavailable

_SOURCES = (".py", ".wat", ".wit")


def cache_folder() -> Path:
    """`TOOLCELL_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("TOOLCELL_CACHE") or platformdirs.user_cache_path("toolcell"))


def _portable() -> bool:
    spelled = os.environ.get("TOOLCELL_PORTABLE") or "0"
    if spelled not in ("0", "1"):
        raise EngineUnavailable(f"TOOLCELL_PORTABLE must be 0 or 1, not {spelled[:40]!r}")
    return spelled == "1"


def cache_key() -> str:
    """A digest of all that goes into a build. Wasmtime itself checks the processor's features."""
    here = Path(__file__).parent
    guest = [path for path in (RUNTIMES / "wasm").rglob("*") if path.suffix in _SOURCES]
    digest = hashlib.sha256(f"{platform.system()} {platform.machine()} {_portable()}".encode())
    for package in ("componentize-py", "wasmtime", "tzdata"):
        digest.update(f"{package} {importlib.metadata.version(package)}".encode())
    for path in [*sorted(guest), here / "build.py", here / "settings.py"]:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _check_private(path: Path) -> None:
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise EngineUnavailable(
            f"other users can write to {path}, so the Wasm runtime there cannot be trusted; "
            "run `chmod go-w` on it, or set TOOLCELL_CACHE to a folder of your own"
        )


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _find(engine: Engine, folder: Path, key: str, unfit: list[str]) -> tuple[Component, str] | None:
    """The first file that loads. Why any before it did not is added to `unfit`."""
    # The name carries the build's digest and the file's checksum, so one rename publishes all.
    for path in sorted(folder.glob(f"{key}-*-*.cwasm")):
        _check_private(folder)
        _check_private(path)
        *_, build, checksum = path.stem.split("-")
        try:
            if _checksum(path) == checksum:
                return Component.deserialize_file(engine, str(path)), build
            unfit.append("the file is damaged")
        except WasmtimeError as error:
            # Wasmtime numbers its causes, and the last one names the processor feature.
            unfit.append(str(error).strip().splitlines()[-1].lstrip(" 0123456789:"))
        except FileNotFoundError:
            continue
    return None


def _store(folder: Path, key: str, native: bytearray, build: str) -> None:
    partial = folder / f"{key}.partial"
    partial.unlink(missing_ok=True)
    with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
        file.write(native)
        file.flush()
        os.fsync(file.fileno())
    for unusable in folder.glob(f"{key}-*.cwasm"):
        unusable.unlink()
    partial.replace(folder / f"{key}-{build}-{zlib.crc32(native):08x}.cwasm")


def load_runtime(engine: Engine, *, build: bool = True) -> tuple[Component, str]:
    """The runtime and its build's digest, built first if need be. Raises EngineUnavailable."""
    folder, key = cache_folder(), cache_key()
    unfit: list[str] = []
    try:
        if found := _find(engine, folder, key, unfit):
            return found
        if not build:
            raise EngineUnavailable(
                f"{folder} has no Wasm runtime that loads; run `toolcell build`"
            )

        import filelock

        from toolcell.engines.wasm.build import build as build_runtime

        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        _check_private(folder)
        with filelock.FileLock(folder / f"{key}.lock"):
            if not (found := _find(engine, folder, key, unfit)):
                _store(folder, key, *build_runtime(portable=_portable()))
                found = _find(engine, folder, key, unfit)
    except OSError as error:
        if unfit:
            raise EngineUnavailable(
                f"the Wasm runtime in {folder} cannot run here ({unfit[-1]}), and cannot be "
                f"replaced: {error.strerror}; build it again, with TOOLCELL_PORTABLE=1 if it is "
                "for other processors, or set TOOLCELL_CACHE to a folder that you can write to"
            ) from error
        raise EngineUnavailable(
            f"the Wasm runtime cannot be cached in {folder}: {error.strerror}; "
            "set TOOLCELL_CACHE to a folder that you can write to"
        ) from error
    if not found:
        raise EngineUnavailable(f"the Wasm runtime that was just built in {folder} does not load")
    return found
