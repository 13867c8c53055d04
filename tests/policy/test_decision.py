from itertools import permutations

import pytest

from toolcell.policy import PolicyError, Verdict, decide, parse_policy

SERVER = '[servers.s]\ncommand = ["x"]\nread = ["get_*", "*_rate"]\nwrite = ["set_*", "pay"]\n'


def verdict(text, tool="pay", arguments=None, mode="write", counts=None, sources=frozenset()):
    policy = parse_policy(SERVER + text)
    rule = policy.rule("s", tool)
    return decide(policy, rule, arguments or {}, mode=mode, counts=counts or {}, sources=sources)


@pytest.mark.parametrize(
    ("tool", "access"),
    [
        ("get_a", "read"),
        ("set_rate", "write"),
        ("pay", "write"),
        ("Pay", None),
        ("pay\n", None),
        ("payout", None),
        ("get_" + "a" * 300, None),
    ],
)
def test_access_comes_from_the_lists(tool, access):
    rule = parse_policy(SERVER).rule("s", tool)
    assert (rule and rule.access) == access


@pytest.mark.parametrize(
    ("tool", "mode", "action"),
    [
        ("get_a", "read", "allow"),
        ("pay", "write", "approve"),
        ("pay", "dry_run", "approve"),
        ("pay", "read", "deny"),
    ],
)
def test_defaults(tool, mode, action):
    assert verdict("", tool, mode=mode).action == action


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["approval = false", "max_calls = 9"], ("allow", False)),
        (["approval = false", 'approval = "user"'], ("approve", True)),
        (["approval = false", 'approval = "user"', "approval = true"], ("approve", False)),
    ],
)
def test_the_strictest_approval_wins_in_any_order(settings, expected):
    for order in permutations(settings):
        tables = zip(["pay", '"p*"', '"*"'], order, strict=False)
        found = verdict("".join(f"[servers.s.tools.{glob}]\n{each}\n" for glob, each in tables))
        assert (found.action, found.user_may_confirm) == expected


def test_a_read_may_need_approval():
    assert verdict("tools.get_pin.approval = true", "get_pin").action == "approve"


def test_every_matching_table_counts_and_constrains():
    text = """
    tools."*" = { max_calls = 5, quota = "9/Hour", arguments.n = { type = "number", maximum = 9 } }
    tools.pay = { max_calls = 2, quota = "3/15m", arguments.n = { type = "number", minimum = 1 } }
    """
    policy = parse_policy(SERVER + text)
    shared, own = policy.rule("s", "pay").counters
    assert policy.rule("s", "get_a").counters == (shared,)
    quotas = [(each.name, each.count, each.seconds) for each in policy.rule("s", "pay").quotas]
    assert quotas == [("s.*", 9, 3600), ("s.pay", 3, 900)]
    assert [verdict(text, arguments={"n": n}).action for n in (0, 5, 10)] == [
        "deny",
        "approve",
        "deny",
    ]
    assert verdict(text, arguments={"n": 5}, counts={shared: 4, own: 1}).action == "approve"
    assert verdict(text, arguments={"n": 5}, counts={shared: 5}).action == "deny"
    assert verdict(text, arguments={"n": 5}, counts={own: 2}) == Verdict(
        "deny", "servers.s.tools.pay.max_calls: at most 2 in one run"
    )


def test_a_tool_table_overrides_the_results_of_its_server():
    policy = parse_policy(SERVER + 'results = "text"\ntools.pay.results = "auto"')
    assert [policy.rule("s", tool).results for tool in ("get_a", "pay")] == ["text", "auto"]


CAP = '{ type = "number", maximum = 500 }'


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (CAP, 500, 500.0000000001),
        (CAP, 1, True),
        (CAP, 1, "1"),
        (CAP, 1, None),
        (CAP, 1, [1]),
        (CAP, 1.5, float("nan")),
        (CAP, -1, float("-inf")),
        (CAP, -(2**63), 900 - 2**64),
        ("{ enum = [1, 2] }", 1, True),
        ("{ const = false }", False, 0),
        ('{ type = "integer", maximum = 9007199254740992 }', 2**53, 2**53 + 1),
        ('{ type = "object" }', {"a": [1]}, {"a": [float("nan")]}),
        ('{ type = "string", pattern = "^a$" }', "a", "a\n"),
        ('{ type = "string", pattern = "^(a+)+$" }', "aa", "a" * 5000 + "!"),
        ('{ type = "string", maxLength = 3 }', "a", "\ud800"),
        ('{ type = "string", format = "email" }', "a@b.example", "nobody"),
        (f'{{ type = "array", items = {CAP} }}', [1], [1, 501]),
    ],
    ids=range(17),
)
def test_argument_constraints(schema, good, bad):
    text = f"tools.pay.arguments.n = {schema}"
    assert verdict(text, arguments={"n": good}).action == "approve"
    assert verdict(text, arguments={"n": bad}).action == "deny"


def test_a_refusal_names_the_rule_and_no_value():
    text = 'tools.pay.arguments.to = { type = "object", additionalProperties = { const = 1 } }'
    reason = verdict(text, arguments={"to": {"private-key": "private-value"}}).reason
    label = "servers.s.tools.pay.arguments.to"
    assert reason == f"{label}: must satisfy additionalProperties.const = 1"


@pytest.mark.parametrize("arguments", [{}, {"max_n": 1, "MAX_N": 900}, {"max_n": 1, "maxN": 900}])
def test_a_constraint_cannot_be_sidestepped(arguments):
    assert verdict(f"tools.pay.arguments.max_n = {CAP}", arguments=arguments).action == "deny"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{ maximum = 5 }", "n: needs type, enum or const"),
        ('{ type = "number", maximun = 5 }', 'n.maximun: unknown .* did you mean "maximum"'),
        ('{ type = "string", maximum = 5 }', "n.maximum: has no effect"),
        ('{ type = "array", items = { maximum = 5 } }', "n.items: needs type"),
        ('{ type = "object", properties.a = { tpye = "null" } }', "properties.a.tpye: unknown"),
        ('{ type = "float" }', "n.type: is not valid JSON Schema: expected string, number"),
        ('{ type = "number", maximum = "5" }', "n.maximum: is not valid JSON Schema"),
        ('{ type = "number", maximum = nan }', "JSON has no nan"),
        ("{ const = 2026-01-01 }", "JSON has no dates"),
        ('{ type = "string", format = "emial" }', "Unknown format"),
        ('{ type = "string", pattern = "(?=a)" }', "lookaround"),
        ('{ type = "string", "$ref" = "other.json" }', "is not valid JSON Schema"),
    ],
)
def test_a_constraint_that_would_not_hold_is_an_error(schema, message):
    with pytest.raises(PolicyError, match=message):
        parse_policy(f"{SERVER}tools.pay.arguments.n = {schema}")


FLOWS = """
tools.pay.approval = "user"
[[flows]]
from = "s.get_*"
to = "s"
action = "approve"
[[flows]]
from = "s.get_pin"
to = "*.pay"
action = "deny"
"""


def test_flows_apply_once_their_source_was_called():
    policy = parse_policy(SERVER + FLOWS)
    assert policy.flows_into("s", "pay")
    assert not policy.flows_into("client", "other")
    assert verdict(FLOWS, "get_b").action == "allow"
    assert verdict(FLOWS).user_may_confirm
    after_read = verdict(FLOWS, sources=set(policy.flow_sources("s", "get_a")))
    assert (after_read.action, after_read.user_may_confirm) == ("approve", False)
    assert verdict(FLOWS, sources=set(policy.flow_sources("s", "get_pin"))) == Verdict(
        "deny", "flows[2]: *.pay is denied once s.get_pin was called"
    )


def test_client_tools_are_routed():
    assert parse_policy("").rule("client", "any").access == "read"
    policy = parse_policy('[client]\nscript = ["a*"]\ndirect = ["ab"]')
    assert [policy.client_route(each) for each in ("aa", "ab", "b")] == ["script", "direct", None]
    assert [bool(policy.rule("client", each)) for each in ("aa", "ab", "b")] == [True, False, False]
