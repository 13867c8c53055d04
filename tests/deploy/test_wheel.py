"""The wheel is whole: it works in an environment that has nothing but what it declares."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def output_of(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.parametrize(
    ("source", "packed"),
    [
        ("runtimes", "toolcell/runtimes"),
        ("python/toolcell/store/migrations", "toolcell/store/migrations"),
        ("python/toolcell/console", "toolcell/console"),
    ],
)
def test_files_that_are_read_at_run_time_are_packed(wheel, source, packed):
    expected = {
        f"{packed}/{path.relative_to(ROOT / source)}"
        for path in (ROOT / source).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith(f"{packed}/")} == expected


def test_the_demo_runs_from_a_fresh_install(wheel, cell, tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv/bin"
    # The same versions give the same cache key, so the runtime that `cell` loaded is reused.
    output_of(programs / "pip", "install", "--constraint", ROOT / "requirements-dev.txt", wheel)
    assert "Building the Wasm runtime" not in output_of(programs / "toolcell", "demo", cwd=tmp_path)
    (tmp_path / "script.py").write_text("print(6 * 7)")
    for engine in ("wasm", "monty"):
        options = "--engine", engine, "--store", "sqlite:///store.db"
        shown = output_of(programs / "toolcell", "run", "script.py", *options, cwd=tmp_path)
        assert "42" in shown.splitlines()
