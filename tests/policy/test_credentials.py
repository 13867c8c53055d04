import base64

import pytest

from toolcell.policy import HIDDEN, PolicyError, parse_policy

SECRET = "planted-Value-1"
RANDOM = "q7Zr2LmX9vB4nK8sT1wY"
WEB = '[servers.s]\nurl = "https://a.example/mcp"\n'
LOCAL = '[servers.s]\ncommand = ["run"]\n'

PLACES = [
    WEB + 'headers.Authorization = "Bearer @"',
    WEB + 'headers.X-Api-Key = "@"',
    WEB + 'oauth = { issuer = "https://id.example", client_id = "me", client_secret = "@" }',
    '[servers.s]\nurl = "https://a.example/mcp?v=1&apiKey=@&w=2"',
    '[servers.s]\nurl = "https://me:@\\u0040a.example/mcp"',
    LOCAL + 'env.PGPASSWORD = "@"',
    LOCAL + 'env.GITHUB_PERSONAL_ACCESS_TOKEN = "@"',
    LOCAL + 'env.DATABASE_URL = "postgresql://app:@\\u0040db/shop"',
    LOCAL + 'env.ODBC = "Server=db;Password=@;Port=1"',
    LOCAL + """env.MCP_HEADERS = '{"Authorization": "Bearer @", "V": "1"}'""",
    '[servers.s]\ncommand = ["run", "--token", "@"]',
    '[servers.s]\ncommand = ["run", "--api-key=@"]',
    '[servers.s]\ncommand = ["run", "--header", "Authorization:Bearer @"]',
    '[servers.s]\ncommand = ["docker", "run", "-e", "API_KEY=@"]',
    '[servers.s]\ncommand = ["sh", "-c", "run --password @ --quiet"]',
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("through_variable", [False, True])
def test_a_credential_is_masked_and_is_in_no_digest_address_or_repr(place, through_variable):
    def load(value):
        text = place.replace("@", "${V}" if through_variable else value)
        return parse_policy(text, env={"V": value})

    policy, rotated = load(SECRET), load("rotated-Value-2")
    server = policy.servers["s"]
    assert SECRET in policy.secrets
    assert (policy.digest, server.address) == (rotated.digest, rotated.servers["s"].address)
    assert SECRET not in repr([policy, server, server.oauth])


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        ("PORT", "54321", False),
        ("DATA", "/var/lib/orders", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google/key.json", False),
        ("TOKEN_URL", "https://id.example/oauth/token", False),
        ("TENANT_ID", RANDOM, False),
        ("STAGE", "production", False),
        ("API_VERSION", "2026-07-28", False),
        ("USE_AUTH", "disabled", False),
        ("MAX_TOKENS", "100000", False),
        ("API_KEY", "test", False),
        ("PASSWORD", "hunter2", True),
        ("AWS_SECRET_ACCESS_KEY", "/aB3/" + RANDOM, True),
        ("STRIPE", RANDOM, True),
        ("ACCOUNT", "ghp_" + RANDOM, True),
    ],
)
def test_only_credentials_are_masked(name, value, masked):
    policy = parse_policy(LOCAL + f'env.{name} = "${{V}}"', env={"V": value})
    assert policy.secrets == ((value,) if masked else ())


def test_the_name_of_a_variable_marks_a_credential_anywhere():
    text = '[servers.s]\ncommand = ["run", "-p", "${DB_SECRET}"]'
    first, second = (parse_policy(text, env={"DB_SECRET": each}) for each in (SECRET, RANDOM))
    assert first.secrets == (SECRET,)
    assert first.servers["s"].address == second.servers["s"].address


def test_other_spellings_of_a_credential_are_masked():
    basic = base64.b64encode(b"me:pass/word1").decode()
    in_url = parse_policy('[servers.s]\nurl = "https://me:pass%2Fword1@a.example"')
    assert set(in_url.secrets) == {"pass%2Fword1", "pass/word1", basic}
    in_header = parse_policy(WEB + f'headers.Authorization = "Basic {basic}"')
    assert in_header.secrets == (basic, "pass/word1")


@pytest.mark.parametrize(
    "text",
    [
        '[servers.s]\nurl = "https://${V}.example/mcp"',
        '[servers.s]\nurl = "https://a.example/${V}"',
        WEB + 'headers.X-Account = "${V}"',
        LOCAL + 'env.DATABASE_URL = "postgresql://app:${V}@${V}/shop"',
        LOCAL + 'cwd = "${V}"',
    ],
)
@pytest.mark.parametrize("values", [("live", "staging"), (RANDOM, RANDOM[::-1])])
def test_the_address_follows_the_real_target(text, values):
    live, staging = (parse_policy(text, env={"V": each}) for each in values)
    assert live.servers["s"].address != staging.servers["s"].address


def test_the_digest_follows_the_rules():
    assert parse_policy(WEB + 'read = ["a"]').digest != parse_policy(WEB + 'write = ["a"]').digest


@pytest.mark.parametrize(
    "text",
    [
        WEB + 'headers.Authorization = "${V}\\n"',
        '[servers.s]\nurl = "${V}"',
        '[servers.s]\nurl = "https://a.example:${V}"',
        LOCAL + 'env.A = "${V}\\u0000"',
        LOCAL + f'env = "{SECRET}"',
        LOCAL + f"env.A = {SECRET}",
        LOCAL + f'env.A = "${{{SECRET}"',
    ],
)
def test_an_error_never_prints_a_secret(text):
    with pytest.raises(PolicyError) as caught:
        parse_policy(text, env={"V": SECRET})
    assert SECRET not in str(caught.value)


def test_secret_arguments_are_redacted_at_any_depth():
    kept = {"page_token": "p", "nextToken": "n", "max_tokens": 5, "key": "k", "author": "a"}
    value = {**kept, "rows": [{"apiKey": "one", "IBAN_1": ["two", 2]}], "new_password": {"a": "3"}}
    copy, hidden = parse_policy('redact = ["*Iban*"]').redacted(value)
    assert copy == {**kept, "rows": [{"apiKey": HIDDEN, "IBAN_1": HIDDEN}], "new_password": HIDDEN}
    assert sorted(hidden) == ["2", "3", "one", "two"]
    assert value["rows"][0]["apiKey"] == "one"
