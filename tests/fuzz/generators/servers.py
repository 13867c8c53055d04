"""What a misbehaving MCP server may answer, and how it may describe its tools."""

import json
from typing import NamedTuple

from hypothesis import strategies as st

from tests.fuzz.generators.values import documents, numbers, texts
from tests.servers.rogue import KINDS

SECRET = "tok-51d0/c4a7+e9b2"

_OPEN = '{"jsonrpc":"2.0","id":$ID,"result":'
_PROPER = [[_OPEN + '{"content":[],"structuredContent":"proper"}}', 1]]
_echoes = st.sampled_from([SECRET, f"Bearer {SECRET}", json.dumps({"token": SECRET})])
_said = texts | _echoes
_blocks = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "text", "image", "resource", "?"])},
    optional={"text": _said | documents, "data": _said, "resource": st.builds(dict, text=_said)},
)
_results = st.fixed_dictionaries(
    {},
    optional={
        "content": st.lists(_blocks, max_size=3) | documents,
        "structuredContent": documents | _echoes,
        "isError": st.booleans(),
        "resultType": st.sampled_from(["complete", "input_required", 7]),
    },
)
_bodies = st.one_of(
    st.builds(dict, result=_results),
    st.builds(dict, error=st.builds(dict, code=numbers, message=_said) | documents),
    st.builds(
        dict,
        method=st.sampled_from(["ping", "sampling/createMessage", "notifications/message", 7]),
        params=st.builds(dict, data=_said) | documents,
    ),
)


@st.composite
def _message(draw):
    id = draw(st.sampled_from(["$ID", "$ID", "$ID", '"$ID"', "null", "-1", "1e9", "[]"]))
    body = json.dumps(draw(_bodies))[1:-1]
    text = draw(st.sampled_from([f'{{"id":{id},{body}}}', f'{{{body},"id":{id}}}']))
    if draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, len(text)))
        junk = draw(st.sampled_from(["", "\xff", "\x00", "\\ud800", "NaN", "\n", "\r", '"']))
        text = text[:at] + junk + text[at + draw(st.sampled_from([0, 1, 10**6])) :]
    return [[text, 1]]


def _repeated(parts, times):
    first, opening, middle, closing, last = parts
    head = _OPEN + '{"structuredContent":' + first
    return [[head, 1], [opening, times], [middle, 1], [closing, times], [last, 1]]


_BULK = [
    ('"', "x", "", "", '"}}'),
    ('"', "\\u00e9", "", "", '"}}'),
    ('"', "[", "", "]", '"}}'),
    ("", "[", "", "]", "}}"),
    ("", '{"a":', "1", "}", "}}"),
    ("[", "0,", "0", "", "]}}"),
    ("", "9", "", "", "}}"),
    ("[", "[],", "", "", ""),
]
_bulk = st.builds(_repeated, st.sampled_from(_BULK), st.sampled_from([150, 900, 5000, 400_000]))


class Replies(NamedTuple):
    kind: str
    engine: str
    frames: list
    paged: bool
    answers: bool
    """Whether a proper reply comes last. Without one, the server may be silent for ever."""


@st.composite
def replies(draw):
    frames = draw(st.lists(st.one_of(_message(), _message(), _bulk), max_size=2))
    frames *= draw(st.sampled_from([1, 1, 2]))
    kind, answers = draw(st.sampled_from(KINDS)), draw(st.integers(0, 5)) < 5
    # A JSON response is one message, the last.
    frames += [_PROPER] * (answers and not (kind == "json" and frames))
    engine = draw(st.sampled_from(["wasm", "monty"]))
    return Replies(kind, engine, frames, draw(st.booleans()), answers)


_PATTERNS = ["^(a+)+$", "^(a|aa)*$", "(a*)*b", "^(?=(a+))\\1$", "(((a{99}){99}){99}){99}", "(", "."]
_REFS = ["#", "#/$defs/a", "#/$defs/b", "#/properties/n", "#/nowhere", "urn:nowhere"]
_leaves = st.one_of(
    st.builds(dict, type=st.sampled_from(["string", "integer", "array", "object", "?", 7])),
    st.builds(dict, pattern=st.sampled_from(_PATTERNS)),
    st.sampled_from(_PATTERNS).map(lambda pattern: {"patternProperties": {pattern: False}}),
    st.sampled_from(_REFS).map(lambda ref: {"$ref": ref}),
    st.builds(dict, enum=st.lists(documents, max_size=2), default=documents, description=texts),
    st.builds(dict, multipleOf=numbers, maximum=numbers),
    texts.map(lambda name: {"type": "string", "x-mcp-header": name}),
    st.just({"type": "string", "x-mcp-header": "Note"}),
    documents,
)


def _branches(inner):
    return st.one_of(
        st.dictionaries(
            st.sampled_from(["allOf", "anyOf", "oneOf", "prefixItems"]),
            st.lists(inner, max_size=3),
            max_size=1,
        ),
        st.dictionaries(st.sampled_from(["items", "not", "if", "then"]), inner, max_size=2),
        st.builds(
            dict, type=st.just("object"), properties=st.dictionaries(texts, inner, max_size=2)
        ),
    )


_schemas = st.recursive(_leaves, _branches, max_leaves=4)
_roots = st.fixed_dictionaries(
    {
        "type": st.just("object"),
        "properties": st.dictionaries(st.just("n") | texts, _schemas, max_size=3),
    },
    optional={
        "$defs": st.fixed_dictionaries({"a": _schemas, "b": _schemas}),
        "required": st.lists(texts, max_size=2),
    },
)
_tools = st.fixed_dictionaries(
    {"name": texts, "description": _said, "inputSchema": _roots},
    optional={"outputSchema": _schemas, "annotations": documents},
)


class Listing(NamedTuple):
    engine: str
    tools: list
    value: object
    """What the script passes for each parameter."""


listings = st.builds(
    Listing,
    engine=st.sampled_from(["wasm", "monty"]),
    tools=st.lists(_tools, min_size=1, max_size=3),
    value=st.sampled_from(["a" * 5000 + "!", {"a" * 5000 + "!": 1}, "x\r\nX-Injected: 1"])
    | documents,
)
