"""The image, the manifests and the workflows agree with the code that they start."""

import re
import shlex
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import click
import pytest
import yaml
from click.testing import CliRunner

from toolcell.cli import toolcell
from toolcell.cli.serve import listening_of, serve, settings_of
from toolcell.cli.supervisor import _CLOSING
from toolcell.http import create_app
from toolcell.limits import GIB, parse_duration
from toolcell.policy import load_policies, load_policy

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy/kubernetes"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
WORKFLOWS = [*(ROOT / ".github/workflows").iterdir(), ROOT / "deploy/check-policies.yml"]
FILES = [ROOT / "Dockerfile", ROOT / "docs/deploy.md", *WORKFLOWS, *ROOT.glob("deploy/**/*.yaml")]


def read(path):
    return yaml.safe_load(path.read_text())


COMPOSE = read(ROOT / "deploy/compose.yaml")["services"]
POD = read(KUBERNETES / "deployment.yaml")["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
IMAGE_ENV = dict(re.findall(r"(TOOLCELL_\w+)=([^$\s]+)", DOCKERFILE))
POD_ENV = {each["name"]: each["value"] for each in CONTAINER["env"] if "value" in each}
COMPOSE_ENV = {
    name: re.sub(r"\$\{\w+:-(.*?)\}", r"\1", value)
    for name, value in COMPOSE["toolcell"]["environment"].items()
}


def configured(monkeypatch, variables):
    """What `toolcell serve` makes of those variables, over the image's own."""
    for name, value in {**IMAGE_ENV, **variables, "TOOLCELL_SECRET": "s" * 32}.items():
        monkeypatch.setenv(name, value)
    given = serve.make_context("serve", []).params
    return settings_of(given), listening_of(given)


def test_each_variable_is_one_that_the_code_reads():
    source = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    known = {param.envvar for param in serve.params}
    known |= set(re.findall(r'environ\.get\("(TOOLCELL_\w+)"', source))
    used = {name for path in FILES for name in re.findall(r"TOOLCELL_[A-Z_]+", path.read_text())}
    assert "TOOLCELL_MAX_MEMORY" in used
    assert used - known == set()


def test_each_command_and_flag_exists():
    text = "\n".join(path.read_text() for path in FILES)
    lines = re.findall(r"(?:RUN |run: |`|^|toolcell )toolcell (?!toolcell)([^`)&|\n]+)", text, re.M)
    assert {"build", "check", "token"} <= {line.split()[0] for line in lines}
    for name, *words in [*map(shlex.split, lines), CONTAINER["args"]]:
        command = toolcell.get_command(click.Context(toolcell), name)
        assert command is not None, name
        flags = {flag for param in command.params for flag in param.opts}
        assert {word for word in words if word.startswith("--")} <= flags, name


def test_the_pod_outlasts_its_drain_and_has_room_above_its_memory_bound(monkeypatch):
    settings, options = configured(monkeypatch, POD_ENV)
    sleep = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert POD["terminationGracePeriodSeconds"] >= sleep + options.drain + _CLOSING
    assert options.drain > max(each.limits.timeout for each in load_policies(KUBERNETES).values())
    limit = CONTAINER["resources"]["limits"]["memory"]
    assert CONTAINER["resources"]["requests"]["memory"] == limit
    assert settings.max_memory <= int(limit.removesuffix("Gi")) * GIB * 3 // 4
    assert [port["containerPort"] for port in CONTAINER["ports"]] == [options.port]
    assert POD["enableServiceLinks"] is False


def test_compose_outlasts_its_drain_and_has_room_above_its_memory_bound(monkeypatch):
    settings, options = configured(monkeypatch, COMPOSE_ENV)
    service = COMPOSE["toolcell"]
    assert parse_duration(service["stop_grace_period"]) >= options.drain + _CLOSING
    policy = load_policy(ROOT / "policies" / Path(COMPOSE_ENV["TOOLCELL_POLICY"]).name)
    assert options.drain > policy.limits.timeout
    assert settings.max_memory <= int(service["mem_limit"].removesuffix("g")) * GIB * 3 // 4
    assert service["ports"] == [f"127.0.0.1:8080:{options.port}"]


def test_each_probe_asks_for_a_route(cell, monkeypatch):
    app = create_app(cell, configured(monkeypatch, {"TOOLCELL_POLICY": "unread"})[1])
    asked = {probe["httpGet"]["path"] for key, probe in CONTAINER.items() if key.endswith("Probe")}
    asked |= set(re.findall(r"'GET', '(.*?)'", DOCKERFILE))
    assert asked <= {resource.canonical for resource in app.router.resources()}


def test_no_secret_has_a_value():
    variables = [pair for service in COMPOSE.values() for pair in service["environment"].items()]
    secrets = [
        value
        for name, value in [*variables, *POD_ENV.items(), *IMAGE_ENV.items()]
        if re.search("SECRET|PASSWORD|KEY|TOKEN", name) and value is not None
    ]
    assert secrets
    assert all(re.fullmatch(r"\$\{\w+:\?.*\}", value) for value in secrets)


def test_egress_reaches_the_model_and_each_tool_server():
    allowed = {
        (peer["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"], port["port"])
        for rule in read(KUBERNETES / "egress.yaml")["spec"]["egress"]
        for peer in rule["to"]
        for port in rule["ports"]
    }
    servers = [each for p in load_policies(KUBERNETES).values() for each in p.servers.values()]
    for url in map(urlsplit, [POD_ENV["TOOLCELL_MODEL_URL"], *(each.url for each in servers)]):
        assert (url.hostname.split(".")[1], url.port) in allowed


def test_the_manifests_policy_passes_its_tests():
    result = CliRunner().invoke(toolcell, ["check", *map(str, KUBERNETES.glob("*.toml"))])
    assert result.exit_code == 0, result.output


def test_a_policy_loads_as_a_config_map_mounts_it(tmp_path):
    (data := tmp_path / "..2026_01_31_09_00_00.1").mkdir()
    (tmp_path / "..data").symlink_to(data.name)
    (generator,) = read(KUBERNETES / "kustomization.yaml")["configMapGenerator"]
    for name in generator["files"]:
        (data / name).write_bytes((KUBERNETES / name).read_bytes())
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert list(load_policies(tmp_path)) == ["orders"]


def test_the_image_is_given_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = [project["project"]["readme"], *wheel["packages"], *wheel["force-include"]]
    copied = set(" ".join(re.findall(r"^COPY ([^-].*) \S+$", DOCKERFILE, re.M)).split())
    assert {Path(path).parts[0] for path in needed} <= copied
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    extras = re.search(r'"\.\[(.*)\]"', DOCKERFILE)[1].split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_a_workflow_only_reads_and_calls_what_exists(path):
    workflow = read(path)
    assert workflow["permissions"] == {"contents": "read"}
    assert not any("permissions" in job for job in workflow["jobs"].values())
    for target in re.findall(r"run: make (\S+)", path.read_text()):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for script in re.findall(r"run: bash (\S+)", path.read_text()):
        assert (ROOT / script).is_file()
