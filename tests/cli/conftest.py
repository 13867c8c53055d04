import logging
import os

import pytest
from click.testing import CliRunner

from toolcell.cli import toolcell


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """`cli("run", "-", input=...)`, in this process, in a folder and on a store of its own."""
    for name in [n for n in os.environ if n.startswith("TOOLCELL_") and n != "TOOLCELL_CACHE"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TOOLCELL_STORE", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.chdir(tmp_path)
    # The log would stay bound to a stream that the runner closes.
    monkeypatch.setattr("toolcell.logs.configure_logging", lambda level=logging.INFO: None)
    return lambda *args, **how: CliRunner().invoke(toolcell, args, catch_exceptions=False, **how)


@pytest.fixture
def policy(tmp_path, shop):
    path = tmp_path / "shop.toml"
    path.write_text('version = 1\nrecord = "full"\n' + shop.toml())
    return path
