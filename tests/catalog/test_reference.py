import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from bench.catalogs import listings, policy_for
from tests.catalog.build import INT, SKILL, STR, catalog, record, spec, tool
from toolcell.catalog import Catalog


def business(size, **options):
    servers = listings(size)
    return Catalog(policy_for(servers), servers, **options)


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": ["null", "number"]}, "float|None"),
        ({"anyOf": [{"enum": ["a", 1]}, {"items": INT}]}, "'a'|1|list[int]"),
        ({"type": "object", "additionalProperties": INT}, "dict[str, int]"),
        ({"$ref": "#/$defs/node"}, "{id: int, children?: list[dict]}"),
        ({"allOf": [record({"a": INT}, ["a"]), record({"b-c": STR})]}, "{a: int, 'b-c'?: str}"),
        (STR | {"format": "date"}, "str(YYYY-MM-DD)"),
        ({"enum": [f"c{n}" for n in range(500)], "type": "string"}, "str"),
        (True, "Any"),
    ],
)
def test_types_are_readable(schema, shown):
    node = record({"id": INT, "children": {"items": {"$ref": "#/$defs/node"}}}, ["id"])
    whole = record({"x": schema}, ["x"]) | {"$defs": {"node": node}}
    assert tool(schema=whole).signature == f"mcp.s.t(x: {shown})"


def test_a_result_type_is_what_the_script_gets():
    def returns(result):
        return tool(output_schema=record({"result": result}, ["result"])).signature

    assert returns({"items": INT}) == "mcp.s.t() -> list[int]"
    assert returns(STR) == "mcp.s.t()"


def test_reference_and_description_show_the_policy():
    rules = """read = ["get"]\nwrite = ["note", "refund"]
        tools.note.approval = false
        tools.refund.arguments.amount = { type = "number", maximum = 500 }"""
    tools = catalog(
        spec("refund", {"amount": INT | {"description": "In cents.", "minimum": 1}}),
        spec("note", description="Add\n  a note."),
        spec("get", {"limit": INT | {"default": 20}}),
        spec("secret"),
        rules=rules,
        skills=[SKILL],
    )
    assert tools.reference().splitlines() == [
        "skills.overdue(days: int) -> dict # Total the unpaid invoices.",
        "mcp.s.get(limit: int=20)",
        "mcp.s.note() [write] # Add a note.",
        "mcp.s.refund(amount: int) [write, approval]",
    ]
    assert tools.describe("refund").splitlines()[1:] == [
        '  policy on amount: {"type": "number", "maximum": 500}',
        "  amount: In cents. (minimum 1)",
    ]
    assert tools.describe("skills.overdue").endswith("# Total the unpaid invoices.")
    entries = json.loads(msgspec.json.encode(tools.entries()))
    assert [entry["access"] for entry in entries] == [None, "read", "write", "write"]


def test_instructions_say_only_what_applies():
    plain = catalog(spec("get")).instructions()
    assert not any(word in plain for word in ("subset", "paginate", "approval", "imports"))
    assert "subset" in catalog(spec("get"), top='engine = "monty"').instructions()
    assert "imports: json, re." in catalog(top='imports = ["re", "json"]').instructions()
    assert "paginate(" in catalog(spec("get", {"cursor": STR})).instructions()
    assert "toolcell.describe_tool(" in catalog(spec("describe_tool")).instructions()


@pytest.mark.parametrize("size", [300, 3000])
def test_a_large_catalog_becomes_an_index_of_every_server(size):
    tools = business(size)
    assert "search_tools(" in tools.instructions()
    assert [line.partition(":")[0] for line in tools.reference().splitlines()[1:]] == [
        f"mcp.{server}" for server in tools.servers
    ]
    assert len(tools.reference().encode()) <= 2400
    assert len(tools.reference(500).encode()) <= 500
    assert len(tools.reference(10**9).splitlines()) == size


def test_text_is_the_same_in_every_process_and_listing_order():
    code = """if True:
        import random
        from bench.catalogs import *
        from toolcell.catalog import Catalog
        for size in (16, 300):
            servers = listings(size, typed=True)
            for specs in servers.values():
                random.shuffle(specs)
            c = Catalog(policy_for(servers), servers)
            print(c.digest, c.instructions(), c.stubs(), c.search("orders"))
    """
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env={"PYTHONHASHSEED": seed, "PYTHONUTF8": "1"},
        )
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("delete an invoice", "mcp.billing.delete_invoice"),
        ("listTickets", "mcp.support.list_tickets"),
        ("get_order", "mcp.shop.get_order"),
        ("creating subscriptions", "mcp.billing.create_subscription"),
        ("who changed the timesheet", "mcp.people.get_timesheet_history"),
        ("unpaid", "skills.overdue"),
        ("getshipmnt", "mcp.shop.get_shipment"),
    ],
)
def test_search_ranks_the_meant_tool_first(query, best):
    assert business(300, skills=[SKILL]).search(query).partition("(")[0] == best


@pytest.mark.parametrize(
    "noise", ['"', "NOT", "name:", "NEAR(", "* ^ -", "'; DROP TABLE offers", "\0\ud800", "²"]
)
def test_a_query_is_only_words(noise):
    tools = catalog(spec("readFile"), spec("other"))
    assert tools.search(f"{noise} file {noise}") == "mcp.s.readFile()"


def test_a_search_without_matches_shows_what_there_is():
    assert catalog(spec("get")).search("zebra").endswith("mcp.s: get")
    assert len(business(300).search("note", 3).splitlines()) == 3
