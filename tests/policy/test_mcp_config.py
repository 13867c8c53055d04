import json

import pytest

from toolcell.contract import ToolSpec
from toolcell.policy import PolicyError, parse_policy
from toolcell.policy.draft import draft, read_mcp_config

CODEX = """\
# Codex
model = "some-model"

[projects."/home/me/app"]
trust_level = "trusted"

[mcp_servers.docs]
command = "npx"
args = ["-y", "docs-mcp", "$5", "${MODE}"]
env_vars = ["DOCS_TOKEN", { name = "HTTP_PROXY", source = "local" }]
cwd = "/srv/docs"
startup_timeout_sec = 40
enabled_tools = ["get", "put", "drop"]
disabled_tools = ["drop"]

[mcp_servers.docs.env]
API_KEY = "planted${x}1"

[mcp_servers.web]
url = "https://a.example/mcp"
bearer_token_env_var = "WEB_TOKEN"
http_headers = { X-Region = "eu", X-Api-Key = "planted-2" }
env_http_headers = { X-Team = "TEAM" }
scopes = ["read"]

[mcp_servers.off]
command = "x"
enabled = false
"""

ZED = """\
// Zed settings
{
  "theme": "One Dark", /* "context_servers": {} */
  "context_servers": {
    "old": {
      "command": {"path": "uvx", "args": ["a"], "env": {"TOKEN": "planted-1"}},
      "settings": {},
    },
    "new": {"source": "custom", "command": "uvx", "args": ["b", "$HOME"], "env": null},
    "web": {"url": "https://a.example/mcp", "headers": {"Authorization": "Bearer planted-2"}},
    "store": {"settings": {"database_url": "planted-3"}},
    "off": {"enabled": false, "settings": {}},
  },
}
"""

CONTINUE = """\
name: My assistant
version: 1.0.0
models:
  - {name: m, apiKey: planted-1}
shared: &shared
  command: npx
mcpServers:
  - name: SQLite MCP
    <<: *shared
    args:
      - --token
      - ${{ secrets.DB_TOKEN }}
      - no
      - 1.10
      - 0755
    env:
      ZONE: ${{inputs.zone}}
      PASSWORD: planted$WORD
      DEBUG: true
  - name: web
    type: streamable-http
    url: https://a.example/mcp
    apiKey: planted-2
    requestOptions:
      verifySsl: true
      headers:
        X-Key: ${{ secrets.acme/web/WEB_KEY }}
  - uses: acme/search-mcp
    with:
      KEY: planted-3
  - uses: https://me:planted-4@a.example/block.yaml
"""

GEMINI = """\
{
  "mcp": {"excluded": ["off"]},
  "mcpServers": {
    "local": {
      "command": "run",
      "args": ["--db=$DB", "$lower", "${KEY}", "$OWN", "$5", "US$DOLLAR"],
      "env": {"KEY": "$KEY", "PASSWORD": "planted$sword", "OWN": "1"},
      "includeTools": ["get(a)", "drop"],
      "excludeTools": ["drop"]
    },
    "web": {"httpUrl": "https://a.example/mcp", "headers": {"Authorization": "Bearer $WEB"}},
    "off": {"command": "x"}
  }
}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="config", **how):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, **{"encoding": "utf-8", **how})
        outline = read_mcp_config(file, folder=tmp_path)
        assert "planted" not in draft(outline, {}) + repr(outline.notes)
        return outline

    return read


def allowed(outline, server):
    listing = [ToolSpec(name=name) for name in ("get", "put", "drop", "other")]
    policy = parse_policy(draft(outline, {server: listing}), secrets=False)
    return [spec.name for spec in listing if policy.rule(server, spec.name)]


def test_codex(read):
    outline = read(CODEX)
    assert outline.unset({}) == {"docs": ["DOCS_TOKEN"], "web": ["WEB_TOKEN"]}
    docs, web = outline.policy({"DOCS_TOKEN": "d", "WEB_TOKEN": "w", "TEAM": "t"}).servers.values()
    assert (docs.command, str(docs.cwd)) == (
        ("npx", "-y", "docs-mcp", "$5", "${MODE}"),
        "/srv/docs",
    )
    assert docs.env == {"DOCS_TOKEN": "d", "HTTP_PROXY": "", "API_KEY": "planted${x}1"}
    assert web.headers == {
        "X-Region": "eu",
        "X-Api-Key": "planted-2",
        "X-Team": "t",
        "Authorization": "Bearer w",
    }
    assert allowed(outline, "docs") == ["get", "put"]
    assert '# The client\'s file turns off: "drop".' in draft(outline, {})
    as_text, scopes, off = outline.notes
    assert "has a $ that was read as text" in as_text
    assert scopes == "mcp_servers.web.scopes was left out; see the oauth key"
    assert off == '"off" is disabled, and was left out'


def test_zed(read):
    outline = read(ZED)
    old, new, web = outline.policy({}).servers.values()
    assert (old.command, old.env) == (("uvx", "a"), {"TOKEN": "planted-1"})
    assert new.command == ("uvx", "b", "$HOME")
    assert web.headers == {"Authorization": "Bearer planted-2"}
    assert any('"store" was left out: a Zed extension' in note for note in outline.notes)


def test_continue(read):
    outline = read(CONTINUE)
    servers = outline.policy({"DB_TOKEN": "d", "zone": "eu", "WEB_KEY": "w"}).servers
    assert servers["SQLite_MCP"].command == ("npx", "--token", "d", "no", "1.10", "0755")
    assert servers["SQLite_MCP"].env == {"ZONE": "eu", "PASSWORD": "planted$WORD", "DEBUG": "true"}
    assert servers["web"].headers == {"Authorization": "Bearer planted-2", "X-Key": "w"}
    notes = "\n".join(outline.notes)
    assert "mcpServers[2].requestOptions.verifySsl was left out" in notes
    assert 'mcpServers[3] was left out: it uses "acme/search-mcp"' in notes
    assert "mcpServers[4] was left out: it uses a block" in notes


def test_gemini(read, monkeypatch):
    monkeypatch.setenv("lower", "set")
    outline = read(GEMINI)
    local, web = outline.policy({"DB": "d", "lower": "l", "KEY": "k", "WEB": "w"}).servers.values()
    assert local.command == ("run", "--db=d", "l", "k", "$OWN", "$5", "US$DOLLAR")
    assert local.env == {"KEY": "k", "PASSWORD": "planted$sword", "OWN": "1"}
    assert (web.transport, web.headers) == ("http", {"Authorization": "Bearer w"})
    assert allowed(outline, "local") == ["get"]


@pytest.mark.parametrize(
    ("name", "value", "notes"), [(".gemini/settings.json", "eu", 0), ("settings.json", "$ZONE", 1)]
)
def test_a_bare_name_is_a_variable_only_for_gemini(read, name, value, notes):
    outline = read('{"mcpServers": {"a": {"command": "x", "env": {"Z": "$ZONE"}}}}', name)
    assert outline.policy({"ZONE": "eu"}).servers["a"].env == {"Z": value}
    assert len(outline.notes) == notes


@pytest.mark.parametrize("name", ["app/.codex/config.toml", "app/.continue/mcpServers/a.yaml"])
def test_a_projects_server_starts_in_the_project(read, tmp_path, name):
    outline = read("[mcp_servers.a]\ncommand = 'x'\ncwd = 'tools'", name)
    assert outline.policy({}).servers["a"].cwd == tmp_path / "app/tools"


def test_an_empty_list_of_enabled_tools_allows_none(read):
    assert allowed(read("[mcp_servers.a]\ncommand = 'x'\nenabled_tools = []"), "a") == []


@pytest.mark.parametrize("value", ["${T:-planted-1}", "${USER}:planted-1", "planted-1${SUFFIX}"])
def test_a_credential_beside_a_variable_is_kept_out_too(read, value):
    read(json.dumps({"a": {"command": "x", "env": {"TOKEN": value}}}))


@pytest.mark.parametrize("text", [CODEX, ZED, CONTINUE, GEMINI], ids=range(4))
@pytest.mark.parametrize("name", ["a.json", "a.TOML", "a.yml", "a.txt"])
def test_how_a_file_is_named_and_saved_does_not_matter(read, text, name):
    saved = read(f"\n{text}\n\n", name, encoding="utf-8-sig", newline="\r\n")
    assert draft(saved, {}) == draft(read(text), {})


def aliases(form):
    levels = (f"a{n + 1}: &a{n + 1} {form % ', '.join([f'*a{n}'] * 9)}\n" for n in range(30))
    return "a0: &a0 {k: v}\n" + "".join(levels)


SERVER = "mcpServers:\n  - command: x\n    "
BAD_FILES = [
    (aliases("[%s]"), "too large once its YAML aliases are expanded"),
    (aliases("{<<: [%s]}"), "too large once its YAML aliases are expanded"),
    ("a: &a [*a]", "nested too deeply"),
    ("a: !!python/object/apply:os.getcwd []", "has no servers"),
    (SERVER + "env: {KEY: *planted}", "line 3 column 16; .* in quotes"),
    (SERVER + "cwd: !planted", "line 3: put text that starts with ! in quotes"),
    (SERVER + "args: [@planted/server]", "line 3 .* in quotes"),
    (SERVER + "env: {KEY:planted}", r"\[1\].env: expected an object of names and values"),
    (SERVER + "env: [KEY=planted]", "expected an object of names and values"),
    (SERVER + "cwd: “planted”", "line 3: use straight quotes"),
    (SERVER + 'cwd: "C:\\planted"', "single quotes"),
    (SERVER + 'cwd: "\\UFFFFFFFF"', "not a character"),
    (SERVER + "cwd: planted\0", "line 3 has a control character"),
    (SERVER + "cwd:\xa0planted", "line 3 has a no-break space"),
    ("mcpServers:\n\t- command: planted", "use spaces, not tabs"),
    (SERVER + "\n" + SERVER, "line 4: this key is given twice"),
    (SERVER + "\n---\n" + SERVER, "keep one document"),
    ("mcpServers:\n  - uses: a/b", 'no server that is enabled .* it uses "a/b"'),
    ("# mcpServers:", "the file is empty"),
    ("model = 'm'", "has no servers"),
    ("[mcp_servers.a]\ncommand = planted", "not valid TOML: .*line 2"),
    ("[mcp_servers.a]\ncommand = 'x'\nargs = [1.10]", r"args\[1\]: .* put it in quotes"),
    ("[mcp_servers.a]\ncommand = 'x'\nenv_vars = ['A=planted']", "name of an environment variable"),
    ("[mcp_servers.a]\ncommand = 'x'\ndisabled_tools = 'a'", "expected a list of names"),
    (
        "[mcp_servers.a]\nurl = 'http://a'\nbearer_token_env_var = 'ghp_planted0123456789AB'",
        "name of an environment variable, not its value",
    ),
]


@pytest.mark.parametrize(("text", "message"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_names_the_cause_and_no_value(read, text, message):
    with pytest.raises(PolicyError, match=message) as caught:
        read(text)
    assert "planted" not in str(caught.value)
