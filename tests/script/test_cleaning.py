import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolcell.script import prepare


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("```python\nf(1)\n```", "\nf(1)\n"),
        ("```\nf(1)\n```\n\n", "\nf(1)\n"),
        ("~~~py\nf(1)\n~~~", "\nf(1)\n"),
        ("~~~python\nf(1)", "\nf(1)"),
        ("````Python 3 title='a\nf(1)\n````", "\nf(1)\n"),
        ("```python\nf(1)\n", "\nf(1)\n"),
        ("```python\nf(1)```", "\nf(1)"),
        ("```f(1)```", "f(1)"),
        ("```python f(1)```\n", "f(1)"),
        ("f(1)\n```\n", "f(1)\n"),
        ("Here's the code (short):\n\n```py\nf(1)\n```\nIt's done.", "\n\n\nf(1)\n"),
        ("# Plan (a)\n```py\nf(1)\n```", "\n\nf(1)\n"),
        ("1. Run:\n   ```py\n   if a:\n       f(1)\n   ```", "\n\nif a:\n    f(1)\n"),
        ("\ufeff```py\r\nf(1)\r\n```\r\n", "\nf(1)\n"),
        ("a\rb\r\nc", "a\nb\nc"),
        ('```py\ns = """\n```\n"""\n```', '\ns = """\n```\n"""\n'),
    ],
)
def test_wrapping_comes_off_and_lines_keep_their_numbers(text, source):
    assert prepare(text).source == source


@pytest.mark.parametrize(
    "text",
    [
        's = """\n```python\nf(1)\n```\n"""',
        "s = f'''{d['#']}\n```\nf(1)\n```\n'''",
        'print("```")',
        "x = 1\n~~~x",
        "```py\nf(1)\n```\nthen\n```py\nf(2)\n```",
        "refund(1)\n```py\nf(1)\n```",
        "```py\nf(1)\n```\nrefund(1)",
        "    if a:\n      b\n  c",
        "  a\nb",
        "  # note\nif a:\n  b",
    ],
)
def test_valid_or_doubtful_text_is_left_alone(text):
    assert prepare(text).source == text


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("\n    if a:\n        b\n\n    c\n  ", "\nif a:\n    b\n\nc\n  "),
        ("\tif a:\n\t\tb", "if a:\n\tb"),
        ("# it's\n  a\n# b\n  c", "# it's\na\n# b\nc"),
        ('  s = """\n  one\ntwo\n    """\n  s', 's = """\n  one\ntwo\n    """\ns'),
        ("  s = 'a\\\n  b'\n  s", "s = 'a\\\n  b'\ns"),
        ("  s = r'\\''\n  s", "s = r'\\''\ns"),
        ("  f(1,\n2)\n  x = 1 + \\\n3", "f(1,\n2)\nx = 1 + \\\n3"),
        ('  f"{d["("]:#x}{{"\n  """\n  a"""', 'f"{d["("]:#x}{{"\n"""\n  a"""'),
    ],
)
def test_margin_comes_off_outside_strings(text, source):
    assert prepare(text).source == source


def test_lone_surrogate_becomes_its_escape():
    assert eval(prepare("'a\ud800'").code.encode()) == "a\ud800"


def test_nul_is_left_for_the_engine_to_refuse():
    assert prepare("x = '\0'\nawait y").code == "x = '\0'\nawait _tc_await(y)"


PIECES = (
    "await |asyncio.gather(|f(|x|t = |[|]|(|)|{|}|*|,|.|:|=|\n|\r|  |\\|'|\"|f\"|'''|```|~~~|#|"
    "\0|\ud800|é|import |from | as |def |main|for | in |lambda |with |case |return |mcp.a.b|"
    "call_tool(|t.append("
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PIECES.split("|")), max_size=30).map("".join))
def test_any_text_gives_a_script_with_the_same_lines(text):
    script = prepare(text)
    assert script.code.encode().count(b"\n") == script.source.count("\n")
    if script.last_expression:
        start, end = script.last_expression
        assert 0 <= start < end <= len(script.code)
