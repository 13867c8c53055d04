"""The cache of the built runtime."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
from wasmtime import Engine
from wasmtime.component import Component

from toolcell.engines.base import EngineUnavailable
from toolcell.engines.wasm import build, cache
from toolcell.engines.wasm.settings import new_engine

LOAD = """
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.settings import new_engine
print(load_runtime(new_engine())[1])
"""


@pytest.fixture
def copy(cell, tmp_path, monkeypatch):
    """The runtime's file, in a cache of the test's own."""
    built = next(cache.cache_folder().glob(f"{cache.cache_key()}-*.cwasm"))
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path))
    return tmp_path / os.path.basename(shutil.copy(built, tmp_path))


SET_ORDER = "print(hash('toolcell'), list({'o1', 'o2', 'o3', 'o4'}))"


async def test_every_build_has_the_same_hash_secret(wasm):
    """A paused run that loops over a set resumes on a replica that built its own runtime."""
    assert (await wasm(SET_ORDER)).stdout == "-1912544248 ['o4', 'o3', 'o2', 'o1']\n"


def test_a_cached_runtime_loads_without_writing(copy):
    assert cache.load_runtime(new_engine())[1] in copy.name
    assert list(copy.parent.iterdir()) == [copy]


@pytest.mark.parametrize("part", ["folder", "file"])
def test_a_cache_that_others_can_write_is_refused(copy, part):
    (copy.parent if part == "folder" else copy).chmod(0o777)
    with pytest.raises(EngineUnavailable, match="other users can write"):
        cache.load_runtime(new_engine())


def test_a_cache_that_cannot_be_made_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(EngineUnavailable, match="TOOLCELL_CACHE"):
        cache.load_runtime(new_engine())


@pytest.mark.parametrize("source", ["_cell/calls.py", "guest.wit", "_memory.wat"])
def test_the_key_follows_the_guest(tmp_path, monkeypatch, source):
    before = cache.cache_key()
    monkeypatch.setattr(cache, "RUNTIMES", shutil.copytree(cache.RUNTIMES, tmp_path / "runtimes"))
    assert cache.cache_key() == before
    with (tmp_path / "runtimes/wasm" / source).open("a") as file:
        file.write("\n")
    assert cache.cache_key() != before


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 features"
)
def test_a_portable_build_is_kept_apart_and_needs_only_the_baseline(tmp_path, monkeypatch):
    (tiny := tmp_path / "tiny.wat").write_text("(component (core module (func)))")
    monkeypatch.setattr(build, "_snapshot", lambda _: tiny)
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path))
    needs = {}
    for portable in "01":
        monkeypatch.setenv("TOOLCELL_PORTABLE", portable)
        cache.load_runtime(new_engine())
        (built,) = tmp_path.glob(f"{cache.cache_key()}-*.cwasm")
        # Wasmtime lists each feature in the file, followed by whether the code may use it.
        needs[portable] = set(
            re.findall(r"has_(\w+)\x02\x01", built.read_bytes().decode("latin-1"))
        )
    assert needs["1"] == {"cmpxchg16b", "popcnt", "sse3", "sse41", "sse42", "ssse3"}
    assert needs["1"] < needs["0"]


def test_a_misspelt_portable_setting_is_refused(monkeypatch):
    monkeypatch.setenv("TOOLCELL_PORTABLE", "yes")
    with pytest.raises(EngineUnavailable, match="must be 0 or 1"):
        cache.load_runtime(new_engine())


def test_a_runtime_that_neither_fits_nor_can_be_replaced_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path))
    key = cache.cache_key()
    cache._store(tmp_path, key, Component(Engine(), "(component)").serialize(), "other")
    # Unlike a folder's mode, this stops root too.
    (tmp_path / f"{key}.lock").mkdir()
    with pytest.raises(EngineUnavailable, match=r"run here \(.*compiled without.*PORTABLE=1"):
        cache.load_runtime(new_engine())


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt_once_by_two_processes(copy):
    with copy.open("r+b") as file:
        file.seek(20_000_000)
        file.write(b"damage")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pair = [subprocess.Popen([sys.executable, "-c", LOAD], **pipes) for _ in range(2)]
    (one, one_log), (other, other_log) = [process.communicate() for process in pair]
    assert [process.returncode for process in pair] == [0, 0]
    assert one == other
    assert (one_log + other_log).count("Building") == 1
    assert [path.name.split("-")[1] for path in copy.parent.glob("*.cwasm")] == [one.strip()]
