import pytest

from toolcell.script import TooComplex, prepare, syntax


def staircase(levels, line="{}if x:\n"):
    return "".join(line.format(" " * level) for level in range(levels)) + " " * levels


DEEP_STRING = 'f"{' * 300 + "1" + '}"' * 300


@pytest.mark.parametrize(
    "text",
    [
        staircase(480) + DEEP_STRING,
        staircase(480, "\f{}if x:\n") + DEEP_STRING,
        "".join(("\t" * (n // 8) + " " * (n % 8) + "if x:\n") for n in range(700)) + "'a'",
        "".join("\t" * (n // 40) * 5 + "\\\n" + " " * (n % 40) + "if x:\n" for n in range(700))
        + "'a'",
    ],
    ids=["spaces", "form feeds", "tabs", "continuations"],
)
def test_indents_that_would_overrun_the_scanner_are_refused(text):
    with pytest.raises(TooComplex, match="300 different indents"):
        prepare(text)


def test_the_deepest_indent_that_is_accepted_parses():
    text = staircase(syntax.MAX_INDENTS - 1) + DEEP_STRING
    assert prepare(text).code == text


def test_parsing_gives_up_at_its_time_bound(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_PARSE_SECONDS", 0.05)
    with pytest.raises(TooComplex, match="to parse"):
        prepare("if x:\n  a\n" + "  #\n" * 30_000)


def test_labels_cannot_multiply_the_script():
    with pytest.raises(TooComplex, match="f-string"):
        prepare('f"{' * 200 + "await x" + '=}"' * 200)


@pytest.mark.parametrize(
    "text",
    [
        "await " + "(" * 5000 + "f()" + ")" * 5000,
        "await f(" * 3000 + ")" * 3000,
        "await a" + ".b()" * 3000,
        "a0 = f()\n" + "".join(f"a{n + 1} = a{n}\n" for n in range(2000)) + "await a2000",
    ],
    ids=["brackets", "awaits", "attributes", "aliases"],
)
def test_depth_needs_no_recursion(text):
    assert prepare(text).code.count("_tc_await(") == text.count("await")


def test_large_tree_keeps_its_text():
    text = "x = '" + "é€" * 2000 + "'"
    root = syntax.parse(text).root_node
    assert not root.has_error
    assert root.text.decode() == text
