import ast
import json

import jwt


def test_from_a_clients_file_to_a_locked_policy(cli, shop, tmp_path):
    server = {"url": shop.url, "headers": {"Authorization": "Bearer abcdef123456789"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": server}}))
    assert "SHOP_TOKEN" in cli("init", "mcp.json").stderr
    assert "abcdef" not in (tmp_path / "policy.toml").read_text()
    assert cli("check", "policy.toml").exit_code == 0
    env = {"SHOP_TOKEN": "abcdef123456789"}
    assert cli("lock", "policy.toml", "--check", env=env).exit_code == 1
    assert "shop.refund" in cli("lock", "policy.toml", env=env).stdout
    assert cli("lock", "policy.toml", "--check", env=env).exit_code == 0
    assert "refund(" in cli("tools", "policy.toml", "-q", "refund", env=env).stdout
    assert ast.parse(cli("tools", "policy.toml", "--pyi", env=env).stdout).body
    (tmp_path / "policy.lock").write_text("damaged")
    assert "written" in cli("lock", "policy.toml", env=env).stdout


def test_check_reports_each_file_and_its_skills(cli, tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills/broken.py").write_text("x = 1")
    (tmp_path / "a.toml").write_text('version = 1\nskills = "skills"')
    (tmp_path / "b.toml").write_text("version = 1")
    done = cli("check", ".")
    assert done.exit_code == 1
    assert "broken.py" in done.stdout
    assert "b.toml: ok" in done.stdout


def test_token(cli):
    secret = "s" * 32
    args = ["--tenant", "acme", "--scope", "approve", "--scope", "audit"]
    token = cli("token", *args, env={"TOOLCELL_SECRET": secret}).stdout.strip()
    claims = jwt.decode(token, secret, ["HS256"], audience="toolcell")
    assert (claims["tenant"], claims["scope"]) == ("acme", "approve audit")
