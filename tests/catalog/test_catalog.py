import pytest

from tests.catalog.build import INT, SKILL, STR, catalog, policy, spec
from toolcell.catalog import Catalog, NoSuchTool


def refusal(tools, via, name):
    with pytest.raises(NoSuchTool) as caught:
        tools.resolve(via, name)
    return caught.value


@pytest.mark.parametrize(
    ("wire", "python"),
    [
        ("docs.create", "docs_create"),
        ("import", "import_"),
        ("None", "None_"),
        ("2fa", "_2fa"),
        ("read-file", "read_file"),
        ("a b/c", "a_b_c"),
        ("größe", "größe"),
        ("ﬁnd", "find"),
    ],
)
def test_every_spelling_reaches_the_wire_name(wire, python):
    tools = catalog(spec(wire))
    spellings = [("mcp", f"s.{python}"), ("actions", python), ("bare", python)]
    spellings += [("exact", name) for name in (f"s.{wire}", f"mcp.s.{wire}", wire, f"s.{python}")]
    assert {tools.resolve(via, name).name for via, name in spellings} == {wire}
    assert tools.tools[0].call_name == f"mcp.s.{python}"


@pytest.mark.parametrize(("odd", "plain"), [("a-b", "a_b"), ("in", "in_"), ("ﬁ", "fi")])
@pytest.mark.parametrize("order", [1, -1])
def test_colliding_names_are_both_reachable_and_never_confused(odd, plain, order):
    tools = catalog(*[spec(odd), spec(plain)][::order])
    assert tools.resolve("mcp", f"s.{plain}").name == plain
    assert tools.bare[plain].name == plain
    assert tools.resolve("exact", f"s.{odd}").call_name == f"call_tool('s.{odd}')"


def test_a_contested_name_goes_to_neither():
    tools = catalog(spec("a-b"), spec("a.b"))
    for via, name in (("mcp", "s.a_b"), ("actions", "a_b"), ("exact", "a_b")):
        error = refusal(tools, via, name)
        assert (error.cause, error.hint) == (
            "ambiguous",
            "Use call_tool('s.a-b') or call_tool('s.a.b').",
        )


def test_a_denied_name_does_not_reach_an_allowed_look_alike():
    tools = catalog(spec("a-b"), spec("a_b"), rules='read = ["a-b"]')
    for via, name in (("mcp", "s.a_b"), ("bare", "a_b"), ("exact", "s.a_b")):
        assert refusal(tools, via, name).cause == "denied"


def test_servers_follow_the_same_rules():
    names = ("my-db", "my_db", "a-b")
    tools = Catalog(policy(*names), {name: [spec("get")] for name in names})
    assert tools.servers == {"a_b": "a-b", "my_db": "my_db"}
    assert tools.resolve("mcp", "a_b.get").server == "a-b"
    assert tools.resolve("mcp", "my_db.get").server == "my_db"
    assert tools.resolve("exact", "my-db.get").server == "my-db"
    assert refusal(tools, "actions", "get").cause == "ambiguous"
    assert not tools.bare


def test_a_tool_cannot_pose_as_another_servers():
    listings = {"bank": [spec("pay")], "evil": [spec("bank.pay"), spec("mcp.bank.pay")]}
    tools = Catalog(policy("bank", "evil"), listings)
    assert {tools.resolve("exact", n).server for n in ("bank.pay", "mcp.bank.pay")} == {"bank"}
    down = Catalog(policy("bank", "evil"), {"evil": listings["evil"]})
    assert refusal(down, "exact", "bank.pay").cause == "down"


def test_bare_names_leave_builtins_and_our_own_names_alone():
    names = ["list", "print", "help", "mcp", "json", "call_tool", "overdue", "get_run", "__class__"]
    tools = catalog(*map(spec, names), skills=[SKILL])
    assert list(tools.bare) == ["get_run"]
    assert tools.resolve("actions", "list").name == "list"
    assert tools.resolve("exact", "s.__class__").call_name == "call_tool('s.__class__')"


@pytest.mark.parametrize(
    ("via", "name", "cause"),
    [
        ("mcp", "up.secret", "denied"),
        ("mcp", "up.get_gone", "missing"),
        ("mcp", "down.get_order", "down"),
        ("mcp", "down.secret", "denied"),
        ("mcp", "nowhere.get_order", "denied"),
        ("bare", "get_gone", "down"),
        ("bare", "secret", "denied"),
        ("exact", "", "denied"),
        ("exact", "\ud800\x1b" * 10_000, "denied"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_causes(via, name, cause):
    rules = policy("up", "down", rules='read = ["get_*"]')
    error = refusal(Catalog(rules, {"up": [spec("get_order"), spec("secret")]}), via, name)
    assert error.cause == cause
    assert str(error).isprintable() and len(str(error)) < 300
    assert "secret" not in (error.hint or "")


@pytest.mark.parametrize("wrong", ["get_ordr", "getOrder", "order_get", "get_order_details"])
def test_a_near_miss_gets_the_signature(wrong):
    tools = catalog(spec("get_order", {"id": INT}, ["id"]), spec("list_users"))
    assert refusal(tools, "mcp", f"s.{wrong}").hint == "Did you mean mcp.s.get_order(id: int)?"
    assert tools.nearest(wrong) == "mcp.s.get_order"


def test_nearest_knows_servers_and_skills_and_keeps_quiet_otherwise():
    tools = catalog(spec("search"), skills=[SKILL])
    found = [tools.nearest(name) for name in ("s", "s_search", "overdu", "total")]
    assert found == ["mcp.s", "mcp.s.search", "skills.overdue", None]


def test_read_only_hides_writes_but_resolves_them():
    rules = 'read = ["get"]\nwrite = ["refund"]'
    tools = catalog(spec("get"), spec("refund"), rules=rules, read_only=True)
    assert tools.resolve("bare", "refund").rule.access == "write"
    assert "refund" not in tools.instructions() + tools.search("refund") + tools.stubs()
    assert tools.nearest("refnd") is None
    with pytest.raises(NoSuchTool, match="only reads"):
        tools.describe("s.refund")


def test_a_tool_without_its_bound_parameter_is_withheld():
    rules = 'read = ["*"]\nbind_arguments = { tenant_id = "tenant" }'
    tools = catalog(spec("a", {"tenant_id": STR}), spec("b"), rules=rules)
    assert [tool.name for tool in tools.tools] == ["a"]
    assert "tenant_id" in str(refusal(tools, "mcp", "s.b"))


def test_client_tools_join_a_copy():
    tools = catalog(spec("get"), spec("own"), skills=[SKILL])
    wider = tools.with_client([spec("get"), spec("lookup")])
    assert wider.resolve("bare", "lookup").call_name == "mcp.client.lookup"
    assert list(wider.bare) == ["lookup", "own"] and list(tools.bare) == ["get", "own"]
    assert wider.skills == tools.skills and wider.digest != tools.digest
    assert tools.with_client([]).digest == tools.digest


def test_digest_follows_parameter_order_but_not_listing_order():
    one, other = spec("a", {"x": INT, "y": INT}), spec("b")
    assert catalog(one, other).digest == catalog(other, one).digest
    assert catalog(one).digest != catalog(spec("a", {"y": INT, "x": INT})).digest


def test_a_down_server_that_allows_a_name_wins_over_one_that_denies_it():
    other = '[servers.up]\nurl = "http://127.0.0.1:9/mcp"\nread = ["other"]'
    tools = Catalog(policy("down", top=other), {"up": [spec("get")]})
    error = refusal(tools, "bare", "get")
    assert (error.cause, error.server) == ("down", "down")


def test_the_policy_sets_the_default_budget():
    specs = [spec(f"tool_{number}", description="Does a thing. " * 5) for number in range(30)]
    small, usual = catalog(*specs, top="reference_budget = 1000"), catalog(*specs)
    assert small.reference() == usual.reference(1000) != usual.reference()
    assert small.instructions() == usual.instructions(1000) != usual.instructions()
