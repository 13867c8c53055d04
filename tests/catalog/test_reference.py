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
        "mcp.s.refund(amount: int) [write, approval] # amount: In cents.",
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


def test_instructions_say_how_to_gather_writes_and_how_many():
    writer = catalog(spec("put"), rules='write = ["*"]', top="limits.writes = 7").instructions()
    assert "7 writes" in writer and "asyncio.gather" in writer
    assert "gather" not in catalog(spec("get")).instructions()


def test_the_first_2_kb_say_how_to_find_the_tools_that_a_client_cuts_off():
    whole = business(40).instructions()
    assert len(whole) > 4000
    assert 'fewer than 40 tools: print(search_tools("keywords"))' in whole[:2000]


def test_descriptions_and_notes_stay_whole_while_they_fit():
    about = "Moves a card. " * 60 + "The last allowed lane is archive."
    note = "The lane. " * 50 + "Or archive."
    tools = catalog(spec("move", {"lane": STR | {"description": note}}, description=about))
    assert tools.reference() == f"mcp.s.move(lane?: str) # {about} | lane: {note}"


@pytest.mark.parametrize("typed", [False, True])
def test_a_smaller_budget_shortens_by_steps_and_is_used(typed):
    servers = listings(60, typed=typed)
    tools = Catalog(policy_for(servers), servers)
    whole = len(tools.reference(10**9).encode())
    for budget in range(4500, whole, 700):
        text = tools.reference(budget)
        assert 0.6 * budget < len(text.encode()) <= budget
        assert all(f"{each.call_name}(" in text for each in tools.tools)
    assert tools.reference(1000).startswith("Index of 60 tools")


def test_one_long_description_does_not_shorten_the_others():
    about = "Reads a card. " * 60 + "That is all."
    tools = catalog(spec("a", description="Long. " * 2000), spec("b", description=about))
    assert tools.reference().endswith(f"mcp.s.b() # {about}")


CARD = record({"id": INT, "title": STR, "lane": STR, "owner": STR}, ["id", "title", "lane"])
CARDS = record({"cards": {"items": CARD}, "next_cursor": STR}, ["cards"])


def test_a_repeated_shape_is_named_once_before_its_first_use():
    tools = catalog(
        spec("get_card", output_schema=CARD),
        spec("list_cards", {"cursor": STR}, output_schema=CARDS),
    )
    assert tools.reference().splitlines() == [
        "Card = {id: int, title: str, lane: str, owner?: str}",
        "mcp.s.get_card() -> Card",
        "mcp.s.list_cards(cursor?: str) -> {cards: list[Card], next_cursor?: str}"
        " [one page; all rows: paginate(mcp.s.list_cards, ...) -> list[Card]]",
    ]
    assert "title: str" in tools.search("list_cards", 1)
    assert "title: str" in tools.describe("get_card")


def test_different_shapes_never_share_a_name():
    other = record({"id": INT, "number": STR, "expiry": STR, "holder": STR})
    tools = catalog(
        *(spec(name, output_schema=CARD) for name in ("get_card", "move_card")),
        *(spec(name, output_schema=other) for name in ("lock_card", "pay_card")),
    )
    lines = tools.reference().splitlines()
    assert "mcp.s.move_card() -> Card" in lines and "mcp.s.pay_card() -> Card2" in lines


@pytest.mark.parametrize(
    ("name", "parameters", "result", "paged"),
    [
        ("find", {"cursor": STR}, None, True),
        ("list_rows", {"page": INT}, None, True),
        ("read_file", {"offset": INT}, None, False),
        ("read_pdf", {"page": INT}, record({"text": STR}), False),
        ("find", {"offset": INT}, CARDS, True),
        ("find", {}, CARDS, False),
    ],
)
def test_only_a_paged_tool_is_marked(name, parameters, result, paged):
    tools = catalog(spec(name, parameters, output_schema=result))
    for text in (tools.reference(), tools.describe(name)):
        assert (f"paginate(mcp.s.{name}" in text) == paged


def test_describe_cuts_nothing_of_a_well_documented_tool():
    about, note = "Edits a page. " * 500 + "The end.", "One of many. " * 150 + "Or the last."
    choices = [f"colour_{n}" for n in range(90)]
    parameters = {f"p{n}": STR | {"description": note} for n in range(6)} | {"c": {"enum": choices}}
    text = catalog(spec("edit", parameters, description=about)).describe("edit")
    assert about in text and text.count(note) == 6 and "colour_89" in text and "…" not in text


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
