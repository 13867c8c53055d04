"""Awkward text and JSON, for the other generators."""

from hypothesis import strategies as st

HOSTILE = [
    *("", " ", "\n", "\r\nX-Injected: 1", "\x00", "\x1b[2J\x1b]0;title\x07", "\x9b31m", "\u2028"),
    *(
        "\u202e",
        "\ufeff",
        "é",
        "😀",
        "ｐａｙ",
        "'",
        '"',
        '"""',
        "\\",
        "#",
        "```",
        "${HOME}",
        "%s",
        "{0}",
    ),
    *('"""\ninjected()\n"""', "'); injected(); ('", "\ndef injected(): ...", "<script>", "../"),
    *(
        "__class__",
        "class",
        "None",
        "self",
        "mcp",
        "print",
        "a.b",
        "a-b",
        "a_b",
        "*",
        "1",
        "x" * 300,
    ),
]
texts = st.one_of(
    st.lists(st.sampled_from(HOSTILE), min_size=1, max_size=3).map("".join), st.text(max_size=8)
)
numbers = st.sampled_from(
    [0, 1, -1, 2, 100, 101, 0.5, 1e308, -1e308, 2**31, 2**63, -(2**63), 10**30]
)
scalars = st.one_of(st.none(), st.booleans(), numbers, texts)
documents = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
