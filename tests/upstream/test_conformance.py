"""The official MCP conformance suite's client scenarios."""

import json
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

pytestmark = pytest.mark.node

NODE = Path(__file__).parents[1] / "node"
SUITE = NODE / "node_modules" / "@modelcontextprotocol" / "conformance" / "dist" / "index.js"
CLIENT = Path(__file__).with_name("conformance_client.py")
SCENARIOS = ("initialize", "tools_call", "sse-retry", "auth/client-credentials-basic")


def suite(*arguments):
    command = ["node", "--import", (NODE / "loopback.mjs").as_uri(), SUITE, *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120
    ).stdout


def waited_enough(check):
    """Whether a resume waited long enough. On a busy machine it may wait longer."""
    details = check.get("details", {})
    return check["id"] == "client-sse-retry-timing" and details.get("tooEarly") is False


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(scenario, tmp_path):
    client = shlex.join([sys.executable, str(CLIENT)])
    options = ["--command", client, "--timeout", "90000", "--output-dir", tmp_path]
    output = suite("client", "--scenario", scenario, *options)
    reports = list(tmp_path.rglob("checks.json"))
    assert len(reports) == 1, f"`make test-node` installs the suite and its Node.js:\n{output}"
    assert not re.search("client exited with|client timed out", output, re.IGNORECASE), output
    checks = [check for check in json.loads(reports[0].read_text()) if not waited_enough(check)]
    assert {check["status"] for check in checks} - {"INFO"} == {"SUCCESS"}, output


def test_the_manual_names_each_scenario_that_is_run_or_left_out():
    manual = (Path(__file__).parents[2] / "docs" / "upstreams.md").read_text("utf-8")
    named = re.findall(r"`([^`]+)`", manual.partition("## Conformance")[2])
    offered = re.findall(r"^  - (\S+)", suite("list", "--client"), re.MULTILINE)
    assert set(SCENARIOS) < set(offered)
    assert [name for name in offered if not any(fnmatchcase(name, each) for each in named)] == []
