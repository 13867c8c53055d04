import sys

import pytest

from toolcell.limits import MIB, Limits
from toolcell.policy import PolicyError, load_policies, load_policy, parse_policy

WEB = '[servers.s]\nurl = "https://a.example/mcp"\nread = ["get_*"]\nwrite = ["refund"]\n'
LOCAL = '[servers.s]\ncommand = ["run"]\nread = ["get"]\n'
RULE = WEB + "[servers.s.tools.refund]\n"
OAUTH = 'oauth = { issuer = "https://id.example", client_id = "me", client_secret = "${S}" }\n'


def test_an_empty_policy_allows_nothing():
    policy = parse_policy("")
    assert (policy.engine, policy.record, policy.limits) == ("wasm", "audit", Limits())
    assert (policy.approval_ttl, policy.max_parallel, policy.imports) == (86400, 16, None)
    assert policy.rule("s", "get") is None


def test_paths_are_relative_to_the_file(tmp_path):
    file = tmp_path / "shop.toml"
    file.write_text(f'skills = "lib"\n{LOCAL}[servers.t]\ncommand = ["x"]\ncwd = "sub"')
    policy = load_policy(file)
    assert (policy.name, policy.skills) == ("shop", tmp_path / "lib")
    assert [each.cwd for each in policy.servers.values()] == [tmp_path, tmp_path / "sub"]


def test_what_the_model_is_told_has_defaults_and_can_be_set():
    def told(policy):
        return policy.learn_shapes, policy.reference_budget, policy.search, policy.search_model

    assert told(parse_policy("")) == (True, 8000, "words", None)
    text = (
        'learn_shapes = false\nreference_budget = "2KB"\nsearch = "semantic"\nsearch_model = "a/b"'
    )
    assert told(parse_policy(text)) == (False, 2000, "semantic", "a/b")


@pytest.mark.parametrize("name", ["models/small", "./not-made-yet"])
def test_a_search_model_folder_is_relative_to_the_file(tmp_path, name):
    (tmp_path / "models/small").mkdir(parents=True)
    policy = parse_policy(f'search_model = "{name}"', folder=tmp_path)
    assert policy.search_model == str(tmp_path / name)


def test_the_narrowest_table_declares_what_a_tool_returns():
    tables = {"*": "null", "get_*": "string", "get_a": "integer", "get_[a]*": "number"}
    text = "".join(f'tools."{g}".returns.type = "{kind}"\n' for g, kind in tables.items())
    policy = parse_policy(WEB + text)
    found = [policy.rule("s", name).returns["type"] for name in ("refund", "get_b", "get_a")]
    assert found == ["null", "string", "integer"]


def test_a_released_policy_keeps_its_digest():
    assert parse_policy(RULE + "max_calls = 1").digest == (
        "sha256:740c806f465b45783c83ecf875f8d9444da25f5355953d305bff8e44b68851b2"
    )


def test_a_file_saved_on_windows_is_the_same_policy(tmp_path):
    file = tmp_path / "p.toml"
    file.write_text("# café\n" + WEB, encoding="utf-8-sig", newline="\r\n")
    assert load_policy(file).digest == parse_policy(WEB).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WEB.encode("utf-16"), "save it as UTF-8"),
        (b"#" * (MIB + 1), "larger than 1MiB"),
        (b"x = " + b"[" * 5000 + b"]" * 5000, "nested too deeply|not valid TOML"),
        (b"x = " + b"9" * 5000, "not valid TOML"),
        (None, "cannot be read: No such file"),
    ],
    ids=["utf-16", "large", "deep", "long number", "missing"],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    file = tmp_path / "p.toml"
    if content:
        file.write_bytes(content)
    with pytest.raises(PolicyError, match=rf"p\.toml: .*({message})"):
        load_policy(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('engin = "wasm"', 'engin: unknown key; did you mean "engine"?'),
        ('engine = "v8"', 'engine: expected "wasm" or "monty"'),
        ("version = 2\nnew = 1", "version: is newer than this Toolcell"),
        ("version = true", "version: expected 1"),
        ('reference_budget = "lots"', "reference_budget: expected bytes or a size"),
        ("reference_budget = 10", "from 500 bytes"),
        ('reference_budget = "2MB"', "from 500 bytes"),
        ('search = "fuzzy"', 'search: expected "words" or "semantic"'),
        (RULE + 'returns = { id = "string" }', "refund.returns: needs type"),
        (RULE + 'returns = { type = "list" }', "returns.type: is not valid JSON Schema"),
        (RULE + 'returns = { "$ref" = "#/nowhere" }', "returns: is not valid JSON Schema"),
        ("max_parallel = 0", "max_parallel: expected int >= 1"),
        ('approval_ttl = "soon"', "approval_ttl: expected seconds"),
        ("approval_ttl = nan", "approval_ttl: expected seconds"),
        ('imports = ["json, re"]', "imports[1]: expected one module"),
        ("[limits]\nmemroy = 1", "limits.memroy: unknown limit; did you mean 'memory'?"),
        ('[limits]\nrecord = "full"', "limits.record: unknown key here; move it above"),
        (WEB + 'engine = "monty"', "servers.s.engine: unknown key here; move it above"),
        (WEB + "haeders = {}", 'servers.s.haeders: unknown key; did you mean "headers"?'),
        (LOCAL + 'args = ["a"]', "servers.s.args: unknown key; put the arguments in the command"),
        (LOCAL + "env = { PORT = 1 }", "servers.s.env.PORT: expected text in quotes, got a whole"),
        ('"a\\nb\\u001b" = 1', '"a\\nb\\u001b": unknown key'),
        ('[servers.s]\ncommand = "a b"', "servers.s.command: expected a list, got text"),
        ("[servers.s]\ncommand = []", "servers.s.command: needs a program"),
        ("[servers.s]", "servers.s: needs either url or command"),
        (WEB + 'command = ["x"]', "servers.s: needs either url or command, not both"),
        ('[servers.client]\ncommand = ["x"]', "servers.client: this name is reserved"),
        ('[servers."a.b"]\ncommand = ["x"]', 'servers."a.b": a server\'s name'),
        ('[servers.s]\nurl = "localhost:80"', "servers.s.url: expected an http://"),
        ('[servers.s]\nurl = "http://a:b/"', "servers.s.url: expected an http://"),
        (WEB + 'env = { A = "b" }', "servers.s.env: needs a command"),
        (LOCAL + 'transport = "sse"', 'servers.s.transport: "sse" needs a url'),
        (LOCAL + 'bind_headers = { X = "session" }', "servers.s.bind_headers: needs a url"),
        (WEB + 'bind_headers = { Host = "tenant" }', "bind_headers.Host: the transport sets"),
        (WEB + 'bind_headers = { "a b" = "tenant" }', "is not a name for an HTTP header"),
        (WEB + 'headers = { x = "1" }\nbind_headers = { X = "tenant" }', "already set by headers"),
        (WEB + 'headers = { X = "a\\r\\nY: b" }', "servers.s.headers.X: a header is at most"),
        (WEB + OAUTH + 'headers = { authorization = "x" }', "already set by oauth"),
        (WEB + OAUTH.replace("https", "http"), "oauth.issuer: OAuth needs https://"),
        (WEB + 'oauth = { client_id = "a" }', 'servers.s.oauth: needs the key "issuer"'),
        (WEB + 'bind_arguments = { t = "tennant" }', 'did you mean "tenant"?'),
        (WEB + 'unbound = ["other"]', 'unbound[1]: "other" names no tool'),
        (WEB + 'headers = { X = "${NOPE}" }', "headers.X: the environment variable NOPE is not"),
        (WEB + 'headers = { X = "${EMPTY}" }', "the environment variable EMPTY is empty"),
        (WEB + 'headers = { X = "${env:S}" }', "headers.X: expected ${NAME}"),
        (WEB + "[servers.s.tools.Refund]", "names no tool that read or write allows; did you"),
        (WEB + '[servers.s.tools."set_*"]', 'servers.s.tools."set_*": "set_*" names no tool'),
        (WEB + "[servers.s.tools.get_*]", "put a glob in quotes"),
        (RULE + 'approval = "false"', 'refund.approval: expected true or false or "user"'),
        (RULE + "max_calls = true", "refund.max_calls: expected a whole number"),
        (RULE + 'quota = "100/month"', "refund.quota: expected calls/period"),
        (RULE + 'quota = "100/0s"', "refund.quota: expected calls/period"),
        (
            WEB + 'bind_arguments.t = "tenant"\ntools.refund.bind_arguments.t = "session"',
            "refund.bind_arguments.t: is already bound to tenant by servers.s",
        ),
        (WEB + '[[flows]]\nfrom = "t"\nto = "s"\naction = "deny"', 'flows[1].from: "t" names no'),
        (WEB + '[[flows]]\nfrom = "s"\nto = "s.x"\naction = "deny"', 'flows[1].to: "s.x" names no'),
        ('[flows]\nfrom = "s"', "write [[flows]], with two brackets"),
        ('[[tests]]\ncall = "s"\nexpect = "deny"', "tests[1].call: expected server.tool"),
        (WEB + 'bind_headers = { Mcp-Name = "tenant" }', "the transport sets"),
        (LOCAL + 'write = ["pay "]', 'servers.s.write: "pay " has a stray space'),
        (LOCAL + 'write = ["p\u200bay"]', '"p\\u200bay" has a stray space or an invisible'),
        ('"ｒｅｃｏｒｄ" = "full"', 'did you mean "record"?'),
        ("```toml\nversion = 1\n```", "remove the ``` lines"),
        ("engine = “wasm”", "use straight quotes"),
        ('engine\u00a0= "wasm"', "invisible character, U+00A0"),
        ('skills = "C:\\Users"', "backslashes in 'single quotes'"),
        ('{"mcpServers": {}}', "`toolcell init` drafts a policy"),
    ],
)
def test_a_mistake_is_one_line_with_its_file_and_key(text, message):
    with pytest.raises(PolicyError) as caught:
        parse_policy(text, name="shop.toml", env={"S": "s3cret-value", "EMPTY": ""})
    line = str(caught.value)
    assert line.startswith("shop.toml: ")
    assert message in line
    assert line.isprintable()


def test_variables_expand_once():
    text = (
        '[servers.s]\ncommand = ["${TOOLCELL_PYTHON}", "${A}", "${B:-b}", "$${A}", "$A", "${C:-}"]'
    )
    server = parse_policy(text, env={"A": "${B}"}).servers["s"]
    assert server.command == (sys.executable, "${B}", "b", "${A}", "$A", "")


def test_a_policy_loads_without_its_secrets():
    text = '[servers.s]\nurl = "${URL}"\n' + OAUTH
    policy = parse_policy(text, env={}, secrets=False)
    assert (policy.servers["s"].url, policy.secrets) == ("${URL}", ())
    whole = parse_policy(text, env={"URL": "https://a.example", "S": "s3cret-value"})
    assert whole.digest == policy.digest
    assert whole.servers["s"].oauth.client_secret == "s3cret-value"


def test_a_folder_gives_its_policies_and_nothing_else(tmp_path):
    files = {"a.toml": WEB, "B.TOML": "", "notes.md": "x", ".#a.toml": "=", "a.toml.bak": "="}
    for name, text in {**files, "pyproject.toml": '[project]\nname = "x"'}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "old.toml").mkdir()
    assert sorted(load_policies(tmp_path)) == ["B", "a"]
    assert list(load_policies(tmp_path / "a.toml")) == ["a"]


@pytest.mark.parametrize("text", ["[server.s]", "version = "])
def test_a_broken_policy_in_a_folder_is_not_skipped(tmp_path, text):
    (tmp_path / "good.toml").write_text(WEB)
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(PolicyError, match=r"bad\.toml"):
        load_policies(tmp_path)


def test_a_folder_with_no_policy_is_an_error(tmp_path):
    with pytest.raises(PolicyError, match="holds no policy"):
        load_policies(tmp_path)
