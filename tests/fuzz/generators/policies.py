"""Policies as plain data, each with grants, requests and the calls that they make."""

from typing import NamedTuple

from hypothesis import strategies as st

SERVERS = ("a", "b")
TOOLS = ("get_x", "get_y", "put_x", "put_y")
# Each glob with the tools that it stands for, so that the model needs no matcher.
GLOBS = {
    "*": TOOLS,
    "get_*": ("get_x", "get_y"),
    "put_?": ("put_x", "put_y"),
    "*_x": ("get_x", "put_x"),
    "[!g]*y": ("put_y",),
    **{name: (name,) for name in TOOLS},
}
CEILINGS = {"tool_calls": 5, "writes": 3}


class Ask(NamedTuple):
    grant: dict
    mode: str | None
    limits: dict
    session: str
    engine: str
    calls: list
    """Each is a server, a tool, arguments, and how the script spells the call."""


class Case(NamedTuple):
    servers: dict
    flows: list
    asks: list[Ask]


_globs = st.lists(st.sampled_from(list(GLOBS)), max_size=2, unique=True)
_tables = st.fixed_dictionaries(
    {},
    optional={
        "approval": st.sampled_from([False, False, False, True, "user"]),
        "max_calls": st.integers(1, 2),
        "quota": st.integers(1, 3),
        "maximum": st.sampled_from([5, 50]),
        "bind": st.just(True),
    },
)


def _allowed(server):
    return [t for t in TOOLS if any(t in GLOBS[g] for g in server["read"] + server["write"])]


@st.composite
def _server(draw):
    server = {"read": draw(st.just(["*"]) | _globs), "write": draw(_globs), "tools": {}}
    if fitting := [glob for glob in GLOBS if set(GLOBS[glob]) & set(_allowed(server))]:
        server["tools"] = draw(st.dictionaries(st.sampled_from(fitting), _tables, max_size=3))
        if draw(st.booleans()):
            server["tools"]["*"] = {"approval": False}
    return server


_modes = st.sampled_from(["write", "write", "write", "read", "dry_run"])
_grants = st.fixed_dictionaries(
    {
        "tenant": st.sampled_from(["t1", "t1", "t2", None]),
        "mode": _modes,
        "scopes": st.sampled_from([{"execute"}] * 14 + [{"execute", "approve"}, {"approve"}]),
        "policy": st.sampled_from([None] * 19 + ["another"]),
    }
)
_arguments = st.sampled_from(
    [{"n": 1}] * 6 + [{"n": 5}, {"n": 6}, {"n": 51}, {"n": "1"}, {}, {"n": 1, "owner": "t2"}]
)
_calls = st.tuples(
    st.sampled_from(("a", "a", "b")),
    st.sampled_from(TOOLS),
    _arguments,
    st.sampled_from(["exact", "attribute"]),
)
_asks = st.builds(
    Ask,
    grant=_grants,
    mode=st.none() | _modes,
    limits=st.sampled_from(
        [{}] * 12 + [{"tool_calls": 2}, {"writes": 1}, {"tool_calls": 6}, {"writes": 4}]
    ),
    session=st.sampled_from(["s1", "s1", "s2"]),
    engine=st.sampled_from(["wasm", "monty"]),
    calls=st.lists(_calls, min_size=2, max_size=7),
)


@st.composite
def cases(draw):
    servers, flows = {name: draw(_server()) for name in SERVERS}, []
    ends = [(name, tool) for name in SERVERS for tool in _allowed(servers[name])]
    if ends:
        end = st.sampled_from(ends + [(name, "*") for name, _ in ends])
        flow = st.tuples(end, end, st.sampled_from(["deny", "approve"]))
        flows = draw(st.lists(flow, max_size=2))
    return Case(servers, flows, draw(st.lists(_asks, min_size=2, max_size=4)))
