import pytest

from toolcell.script import prepare


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("1 + 1", "1 + 1"),
        ("x = 1\nx  # the answer\n# done\n", "x"),
        ("a; b;", "b"),
        ("a, b", "a, b"),
        ("*a, b", "*a, b"),
        ("f(\n  1,\n)", "f(\n  1,\n)"),
        ("a[\n  1\n] + \\\n  2", "a[\n  1\n] + \\\n  2"),
        ("é = await f('€')\nawait g(é) # ü", "await _tc_await(_tc_later(g)(é))"),
        ("", None),
        ("x = 1", None),
        ("x += 1", None),
        ("x: int", None),
        ("x := 1", None),
        ("if a:\n  b", None),
        ("if a: b; c", None),
        ("if __name__ == '__main__':\n  a\n  b()  # c\n", "b()"),
        ("if __name__ == '__main__':\n  a = b", None),
        ("if __name__ == '__main__':\n  a\nelse:\n  b", None),
        ("a\n  b", None),
        ("1 +\n2", None),
        ("f(1", None),
    ],
)
def test_last_expression(text, expression):
    script = prepare(text)
    span = script.last_expression
    assert (script.code[slice(*span)] if span else None) == expression


@pytest.mark.parametrize(
    ("text", "returns"),
    [
        ("return", True),
        ("if a:\n  return 1", True),
        ("def f():\n  return 1\nreturn f()", True),
        ("def f():\n  def g():\n    pass\n  return g", False),
        ("'return'", False),
    ],
)
def test_return_outside_a_function(text, returns):
    assert prepare(text).returns is returns


def test_words_include_those_in_fields():
    assert {"größe", "a_1", "b"} <= prepare("größe = f'{a_1.b}'").words


@pytest.mark.parametrize(
    ("text", "references"),
    [
        ("import mcp\nmcp.a.b(1).c\nf = mcp.a.d", [("mcp", "a.b", 2), ("mcp", "a.d", 3)]),
        ("[*mcp.a.b()]", [("mcp", "a.b", 1)]),
        ("from mcp import a as s\ns.b()", [("mcp", "a.b", 2)]),
        ("from mcp.a import b\nb()", [("mcp", "a.b", 2)]),
        ("actions.t(1)\nactions.__dict__", [("actions", "t", 1)]),
        ("toolcell.call_tool('a.b-c', {})\ntoolcell.call_tool(f'a.{x}')", [("exact", "a.b-c", 1)]),
        ("paginate(rows)", [("bare", "paginate", 1), ("bare", "rows", 1)]),
        ("print(len(get_user(1)))", [("bare", "get_user", 1)]),
        ("actions = []\nactions.append(1)", []),
        ("def f(mcp):\n  mcp.a.b()", []),
        ("from math import *\nsqrt(2)", []),
        ("def a(b, c=1, *d, e: int, **f): a(); b(); c(); d(); e(); f()", []),
        ("for a, (b, *c) in x: a(); b(); c()\n[d() for d in x]\n(e := 1); e()", []),
        ("with x as (a, b): a(); b()\nlambda c: c()\nclass D: D()", []),
        ("try: pass\nexcept E as a: a()\nimport b.c, d as e\nb(); e()", []),
        ("match x:\n  case [a, *b] | {1: c, **d} | K(k=e) as f: a(); b(); c(); d(); e(); f()", []),
    ],
)
def test_references(text, references):
    assert [(r.via, r.name, r.line) for r in prepare(text).references] == references


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("print(1)\ndef main():\n  main()\n# main()", "`main()`"),
        ("async def main():\n  pass", "`await main()`"),
        ("'Doc.'\nimport json\nN = 3\ndef a(): pass\ndef run(x): a()", "`run(...)`"),
    ],
)
def test_function_that_is_never_called_warns(text, advice):
    (warning,) = prepare(text).warnings
    assert warning.kind == "never_called"
    assert advice in warning.message


@pytest.mark.parametrize(
    "text",
    [
        "def main(): pass\nif __name__ == '__main__':\n  main()",
        "def main(): pass\nretry(main)",
        "@run\ndef main(): pass",
        "def f(): pass\nx = f()",
        "def unused(): pass\nprint(1)",
    ],
)
def test_script_that_does_something_does_not_warn(text):
    assert prepare(text).warnings == ()
