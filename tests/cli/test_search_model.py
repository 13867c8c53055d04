import shutil
import sys

import pytest

from tests.search_model import SEMANTIC, damaged_model, default_model
from toolcell.contract import ToolSpec
from toolcell.policy import load_policy


@pytest.fixture
def write(tmp_path):
    return lambda text: (tmp_path / "p.toml").write_text(f"version = 1\n{SEMANTIC}{text}")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in which `build` makes no Wasm runtime."""
    monkeypatch.setenv("TOOLCELL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("toolcell.engines.wasm.cache.load_runtime", lambda engine: (None, "0"))
    return tmp_path / "cache/search"


def test_check_says_to_build_and_downloads_nothing(cli, write, cache):
    write("")
    done = cli("check", "p.toml")
    assert (done.exit_code, "run `toolcell build --policy`" in done.stdout) == (1, True)
    assert not cache.exists()


@pytest.mark.parametrize("command", [["check"], ["build", "--policy"], ["tools", "-q", "a"]])
def test_without_the_extra_it_says_to_install_it(cli, write, cache, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    write("")
    done = cli(*command, "p.toml")
    assert done.exit_code != 0
    assert "pip install 'toolcell[search]'" in done.output


@pytest.mark.parametrize("command", [["check"], ["build", "--policy"]])
def test_a_folder_must_hold_a_model(cli, write, cache, tmp_path, command):
    write('search_model = "./mine"')
    assert "mine must hold tokenizer.json and one of" in cli(*command, "p.toml").output
    damaged_model(tmp_path / "mine")
    done = cli(*command, "p.toml")
    assert (done.exit_code != 0, "mine does not load" in done.output) == (True, True)
    assert (tmp_path / "mine/model.onnx").exists()


def test_build_fetches_nothing_for_word_search_and_needs_no_secret(cli, cache, tmp_path):
    (tmp_path / "p.toml").write_text('version = 1\n[servers.s]\ncommand = ["${UNSET_HERE}"]')
    assert cli("build", "--policy", ".").stdout.startswith("The Wasm runtime")
    assert not cache.exists()


def test_build_reads_no_policy_from_the_environment(cli, cache):
    assert cli("build", env={"TOOLCELL_POLICY": "absent.toml"}).exit_code == 0


@pytest.mark.parametrize(("count", "suggested"), [(49, False), (50, True)])
def test_init_suggests_it_for_many_tools(cli, tmp_path, monkeypatch, count, suggested):
    specs = [ToolSpec(name=f"t{number}", input_schema={}) for number in range(count)]
    monkeypatch.setattr("toolcell.cli.local.list_tools", lambda policy: {"s": specs})
    done = cli("init", "--command", "server", "--name", "s")
    assert ('search = "semantic"' in done.stderr) == suggested
    path = tmp_path / "policy.toml"
    assert load_policy(path).search == "words"
    path.write_text(path.read_text().replace("# search =", "search ="))
    assert (load_policy(path).search == "semantic") == suggested


@pytest.mark.search
def test_build_replaces_a_damaged_model_and_then_downloads_no_more(cli, write, cache, shop):
    damaged_model(cache / "Xenova--all-MiniLM-L6-v2")
    write(shop.toml())
    assert "run `toolcell build --policy`" in cli("check", "p.toml").stdout
    assert "Downloading" in cli("build", "--policy", "p.toml").stderr
    again = cli("build", "--policy", "p.toml")
    assert (again.stderr, "model of p is ready" in again.stdout) == ("", True)
    assert [path.name for path in cache.iterdir()] == ["Xenova--all-MiniLM-L6-v2"]
    assert cli("check", "p.toml").exit_code == 0
    assert cli("tools", "p.toml", "-q", "sum of 2 and 3").stdout.startswith("mcp.shop.add(")


@pytest.mark.search
@pytest.mark.parametrize(
    ("name", "problem"),
    [("not a name", "cannot download"), ("distilbert/distilgpt2", "exported to ONNX")],
)
def test_a_model_that_cannot_be_fetched_leaves_nothing(cli, write, cache, name, problem):
    write(f'search_model = "{name}"')
    done = cli("build", "--policy", "p.toml")
    assert (done.exit_code, problem in done.stderr) == (2, True)
    assert list(cache.iterdir()) == []


@pytest.mark.search
def test_a_model_in_a_folder_beside_the_policy(cli, write, shop, tmp_path):
    shutil.copytree(default_model(), tmp_path / "mine")
    (tmp_path / "mine/onnx/model_quantized.onnx").rename(tmp_path / "mine/model.onnx")
    write(f'search_model = "mine"\n{shop.toml()}')
    done = cli("tools", "p.toml", "-q", "sum of 2 and 3", env={"TOOLCELL_CACHE": "absent"})
    assert done.stdout.startswith("mcp.shop.add(")
