import json
import os
import subprocess
import sys

import pytest

from tests.cli.processes import TOOLCELL
from toolcell.cli import toolcell


def test_a_windows_script_runs_with_inputs_and_a_clock(cli, tmp_path):
    code = "\ufeffimport datetime\r\nprint(datetime.date.today())\r\ninputs\r\n"
    (tmp_path / "a.py").write_bytes(code.encode())
    pairs = ["-i", "n=30", "-i", "id=007", "-i", "sha=12e45"]
    done = cli(
        "run",
        "a.py",
        "--inputs",
        "-",
        *pairs,
        "--now",
        "2026-01-31T09:00:00Z",
        input='{"n": 1, "kept": true}',
    )
    day, _, value = done.stdout.partition("\n")
    assert (done.exit_code, day) == (0, "2026-01-31")
    assert json.loads(value) == {"n": 30, "kept": True, "id": "007", "sha": "12e45"}


def test_a_script_cannot_drive_the_terminal(cli):
    code = r'print("\x1b]0;x\x07\x9b2J\r[red]é"); raise ValueError("\x1b[2J")'
    done = cli("run", "-", input=code)
    assert done.exit_code == 1
    assert done.stdout == r"\x1b]0;x\x07\x9b2J\r[red]é" + "\n"
    assert r"\x1b[2J" in done.stderr
    exact = cli("run", "-", "--json", input=code).stdout
    assert "\x9b" not in exact
    assert json.loads(exact)["stdout"] == "\x1b]0;x\x07\x9b2J\r[red]é\n"


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ("run gone.py", "gone.py: No such file"),
        ("run .", "Is a directory"),
        ("run latin.py", "line 2 is not UTF-8"),
        ("run big.py", "larger than 128KiB"),
        ("run ok.py -p bad.toml", "verison"),
        ("run ok.py --inputs ok.py", "must hold a JSON object"),
        ("run ok.py --limit timeout=1d", "ceiling"),
        ("run ok.py --store sqlite:///ok.py/store.db", "ok.py"),
        ("runs --store mysql://x", "bad store URL"),
        ("runs --url 127.0.0.1", "must look like"),
        ("show ex_1", "no such run"),
        ("token", "TOOLCELL_SECRET"),
        ("serve -p ok.toml --host 0.0.0.0", "beyond loopback"),
        ("init gone.json -o ok.toml", "--force"),
    ],
)
def test_a_mistake_is_one_line(cli, tmp_path, args, says):
    files = {"ok.py": b"1", "latin.py": b"1\n'\xe9'", "big.py": b"#" * 200_000}
    for name, data in {**files, "bad.toml": b"verison = 1", "ok.toml": b"version = 1"}.items():
        (tmp_path / name).write_bytes(data)
    done = cli(*args.split())
    assert done.exit_code == 2
    (line,) = done.stderr.splitlines()
    assert says in line


@pytest.mark.parametrize("name", toolcell.commands)
def test_each_option_has_help(cli, name):
    assert cli(name, "--help").exit_code == 0
    options = [p for p in toolcell.commands[name].params if p.param_type_name == "option"]
    assert [option.name for option in options if not option.help] == []


def test_a_trivial_run_is_lean_and_survives_an_ascii_locale(cli):
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-X", "importtime", "-m", "toolcell", "run", "-"]
    cli("runs")
    done = subprocess.run(command, input="print('é')".encode(), capture_output=True, env=env)
    assert done.returncode == 0
    assert done.stdout.decode().strip() in ("é", r"\xe9")
    imported = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert "sqlalchemy" in imported
    assert not imported & {"mcp", "aiohttp", "alembic", "wasmtime"}


@pytest.mark.slow
def test_a_closed_pipe_is_no_traceback(cli):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*TOOLCELL, "run", "-"]
    done = subprocess.run(command, input=b"print(1)", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")
