"""Scripts as fenced code, for a model with no tool parser."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bridge.agent import Agent, bridged, roles, tool
from tests.bridge.model_double import Reply
from toolcell.bridge.fenced import FenceFilter, find_block

EMAIL = "mcp.shop.send_email(to='bo@example.com')"


@pytest.fixture(scope="module")
async def fenced(cell, model_server):
    async with bridged(cell, model_server.url, fenced_code=True) as client:
        yield client


async def test_a_block_runs_and_the_caller_never_sees_it(fenced, model, stream):
    block = "```python\nprint(mcp.shop.add(2, int(lookup(key='n'))))\n```"
    model.plan(Reply(f"Adding.\n{block}\nOutput: 99"), Reply("Use `5`:\n```json\n5\n```"))
    agent = Agent(fenced, stream=stream, tools=[tool("lookup", key="string")])
    assert await agent.say("2+n?") == ("Adding.\n" if stream else "")
    assert await agent.give("3") == "Use `5`:\n```json\n5\n```"
    request = model.requests[1]
    assert "tools" not in request and "lookup" in request["messages"][0]["content"]
    assert roles(request) == ["system", *["user", "assistant"] * 3, "user"]
    assert request["messages"][-2]["content"] == f"Adding.\n\n{block}"
    assert "5" in request["messages"][-1]["content"]
    assert "Output: 99" not in json.dumps(request)


async def test_examples_come_between_the_system_message_and_the_question(fenced, model):
    model.plan(Reply("Hello."))
    await Agent(fenced).say("Hi")
    system, *shown, question = (message["content"] for message in model.requests[0]["messages"])
    assert "exchanges are examples, with made-up output" in system and question == "Hi"
    assert shown[1].startswith("```python\nprint(mcp.shop.get_order(")


async def test_a_model_with_a_tool_parser_gets_no_examples(agent, model):
    model.plan(Reply("Hello."))
    await agent.say("Hi")
    assert roles(model.requests[0]) == ["system", "user"]


def fence(code):
    return Reply(f"```python\n{code}\n```")


async def test_after_a_bad_call_the_question_is_asked_again_with_a_note(fenced, model):
    model.plan(fence("print(add(40))"), fence("print(add(40, 2))"), Reply("42."))
    assert await Agent(fenced).say("40+2?") == "42."
    first, second, third = (request["messages"] for request in model.requests)
    note, question = second[-1]["content"].split("\n\n")
    assert note.startswith("Note: mcp.shop.add needs 'b'. mcp.shop.add(a: ")
    assert (second[:-1], question) == (first[:-1], "40+2?")
    assert third[: len(first)] == first and "add(40)" in third[len(first)]["content"]


@pytest.mark.parametrize(
    "code",
    [
        "mcp.shop.fail()",
        f"{EMAIL}\nadd(40)",
        "send_email()",
        "get_order('A-1')['nope']",
        "mcp.other.add(1, 2)",
    ],
)
async def test_after_any_other_failure_the_model_sees_its_script(fenced, model, shop, code):
    model.plan(fence(code), Reply("It failed."))
    await Agent(fenced).say("go")
    question, script, output = (each["content"] for each in model.requests[1]["messages"][-3:])
    assert question == "go" and code in script and "Error (" in output


@pytest.mark.parametrize(
    "reply",
    [Reply(f"```python\n{EMAIL}\n"), Reply(f"```python\n{EMAIL}\n```\nAnd", finish="length")],
    ids=["unclosed", "length"],
)
async def test_a_cut_off_block_never_runs(fenced, model, shop, reply):
    model.plan(reply, Reply("Sorry."))
    await Agent(fenced).say("go")
    assert "cut off" in model.requests[1]["messages"][-1]["content"] and shop.writes() == []


@pytest.mark.parametrize(
    "reply",
    [
        "mcp.shop.add(40, 2)",
        "`add(a=40, b=2)`\n",
        "```\nprint(mcp.shop.add(40, 2))\n```",
        "total = mcp.shop.add(\n    40, 2\n)\nprint(total)",
    ],
)
async def test_a_reply_that_only_calls_a_read_is_run(fenced, model, stream, reply):
    model.plan(Reply(reply), Reply("It is 42."))
    assert await Agent(fenced, stream=stream).say("40+2?") == "It is 42."
    *_, script, output = model.requests[1]["messages"]
    assert script["content"].startswith("```python\n") and output["content"].endswith("\n42")


@pytest.mark.parametrize(
    "reply",
    [
        EMAIL,
        f"mcp.shop.add(1, {EMAIL})",
        "call_tool('shop.send_email', {'to': 'bo@example.com'})",
        "lookup(key='n')",
        '<tool_call>[{"name": "add", "arguments": {"a": 1, "b": 2}}]</tool_call>',
        '{"name": "execute_python", "arguments": {"code": "1"}}',
    ],
)
async def test_any_other_bare_call_is_neither_run_nor_shown(fenced, model, shop, stream, reply):
    model.plan(Reply(reply), Reply("Shall I?"))
    agent = Agent(fenced, stream=stream, tools=[tool("lookup", key="string")])
    assert (await agent.say("go"), agent.bill["runs"], shop.writes()) == ("Shall I?", [], [])
    assert "only a ```python block runs" in model.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "reply",
    [
        "Yes",
        "sqrt(2)",
        "f('add')",
        "add(a, b) sums two numbers (or more)",
        "Use mcp.shop.add(1, 2)",
        '{"name": "add", "age": 3}',
    ],
)
async def test_an_answer_that_looks_a_little_like_a_call_is_an_answer(fenced, model, stream, reply):
    model.plan(Reply(reply))
    agent = Agent(fenced, stream=stream)
    assert (await agent.say("go"), agent.bill["runs"]) == (reply, [])


async def test_fenced_code_is_only_text_unless_asked_for(agent, model, shop):
    model.plan(Reply(text := f"```python\n{EMAIL}\n```"))
    assert (await agent.say("go"), shop.writes()) == (text, [])


async def test_a_direct_tool_needs_a_tool_parser(fenced, model):
    with pytest.raises(openai.BadRequestError, match="transfer"):
        await Agent(fenced, tools=[tool("transfer")]).say("go")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```py\r\nx = 1\r\n```\r\n", "x = 1\r\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\na\n```\n```python\nb\n```", "a\n"),
        ("```pycon\n>>> 1\n```", None),
        ("Write ```python\nto begin", None),
        ("Write ```python\nto begin:\n```python\na\n```", "a\n"),
        ("1. Run:\n   ```python\n   if a:\n\n       b\n   ```\n2. Read", "if a:\n\n    b\n"),
        ("Sure: ```python\na\n```", "a\n"),
        ("```Python\na\n```", "a\n"),
        ("``` PY\na\n```", "a\n"),
        ("```python\na\nb```", "a\nb\n"),
        ("```python\na```\nOutput:\n```\n1\n```", "a\n"),
        ("```python\na  # one```\n", "a  # one\n"),
        ("```python\na  # not ```\nb\n```", "a  # not ```\nb\n"),
        ("```python\ns = '''\n  ```\n'''\nb\n```", "s = '''\n  ```\n'''\nb\n"),
        ("<think>\n```python\na\n```\n</think>\n```python\nb\n```", "b\n"),
        ("<think>\n```python\na\n</think>```python\nb\n```", "b\n"),
        ("<think>\n```python\na\n```\n", None),
        ("Maybe\n```python\na\n```\nNo.</think>Shall I?", None),
        ("<think>a</think>So<thinking>\n```python\na\n```\n</thinking>", None),
        ("```python\nprint('<think>')\n```", "print('<think>')\n"),
    ],
)
def test_which_block_is_the_script(text, code):
    block = find_block(text)
    assert (block and block.code) == code
    assert block is None or block.closed


async def test_code_that_the_model_only_thinks_about_never_runs(fenced, model, shop, stream):
    model.plan(Reply(text := f"<think>\n```python\n{EMAIL}\n```\nNo, ask.</think>Shall I?"))
    agent = Agent(fenced, stream=stream)
    assert (await agent.say("go"), agent.bill["runs"], shop.writes()) == (text, [], [])


@given(st.lists(st.sampled_from([*"`pPy \na", "``", "py", "thon", "```python\n", "</think>"])))
def test_the_filter_passes_a_prefix_and_no_script_however_the_text_is_split(pieces):
    gate, text = FenceFilter(), "".join(pieces)
    passed = "".join(map(gate.feed, pieces))
    assert passed == text[: gate.passed] and "```py" not in passed.lower()
    if block := find_block(text):
        assert block.before.startswith(passed)


async def test_the_model_is_told_when_its_turn_is_the_last(cell, model):
    model.plan(Reply("```python\n1\n```"), Reply("One."))
    async with bridged(cell, model.url, fenced_code=True, max_turns=2) as client:
        await Agent(client).say("go")
    assert model.requests[1]["messages"][-1]["content"].endswith("Give your answer now.")
