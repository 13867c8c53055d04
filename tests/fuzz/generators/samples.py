"""Where atheris starts from, for each parser: sound inputs, and words to splice into them."""

import json
from typing import NamedTuple

from tests.fuzz.campaign import ROOT


class Samples(NamedTuple):
    inputs: list[str]
    words: list[str]


def _files(pattern):
    return [path.read_text("utf-8") for path in sorted(ROOT.glob(pattern))]


def _json(*values):
    return [json.dumps(value) for value in values]


_JSON = ["null", "true", "[]", "{}", '""', "-1", "1e999", "0.5", "9" * 30, "\\ud800", "\\u0000"]


def _keys(names):
    return _JSON + [f'"{name}"' for name in names.split()]


SCRIPT = Samples(
    [
        *_files("tests/corpus/[acdgmw]*.py"),
        "```python\n  import mcp\n  a, b = await asyncio.gather(f(1), mcp.s.t(x=2))\n```",
        "from mcp.s import t as u\nts = [u(i) for i in x]\nreturn await asyncio.gather(*ts)",
        "async def main():\n    async with L() as l:\n        async for r in paginate(actions.t):\n"
        "            print(f'{await call_tool(\"s.t\")!r}')\nasyncio.run(main())",
    ],
    [
        *("await ", "async ", "lambda: ", "yield ", "return ", "del ", "*", "```", "'''", "\\\n"),
        *("\r", "\t", "\x0c", "é", ":=", "@", "#", ";"),
        "mcp.s.t()",
        *("asyncio.gather(", "asyncio.create_task(", "import ", "super().", "except* "),
    ],
)
POLICY = Samples(
    _files("policies/*.toml"),
    [
        *["true", "inf", "nan", "-1", "[]", "{}", "${A}", "${", "*", "[!", "?"],
        *["\\u0000", "1979-05-27", "[[flows]]", "[[tests]]"],
        *["[client]", '"user"', '"$ref"', '"1/0s"'],
        *['url = "http://[::1"', "command = []", "oauth = {}"],
    ],
)
MCP_CONFIG = Samples(
    [
        *_json(
            {"mcpServers": {"a": {"command": "npx", "args": ["-y", "${A}"], "env": {"K": "v"}}}},
            {
                "servers": {
                    "b": {"type": "sse", "url": "http://u:p@h:1/s?key=k", "headers": {"A": "b"}}
                }
            },
        ),
        '// note\n{"a b": {"command": "uv run \\"x y\\"", "cwd": "${workspaceFolder}",},}',
        '{"context_servers": {"a": {"command": {"path": "x", "args": ["$A"]}}}}',
        '{"mcpServers": {"a": {"httpUrl": "http://h/$A", "includeTools": ["b"]}}}',
        '[mcp_servers.a]\ncommand = "x"\nenv_vars = ["A"]\ndisabled_tools = ["b"]\n',
        "mcpServers:\n- &a\n  url: http://h\n  apiKey: ${{ secrets.A }}\n- <<: *a\n- uses: a/b\n",
    ],
    [*_keys("url command args env cwd headers disabled"), "${input:", "${env:", "}", "/*", "*/"],
)
FRAMING = Samples(
    [
        'event: message\r\nid: 1\r\ndata: {"jsonrpc":"2.0","id":1,"result":{}}\r\n\r\n',
        'data: {"result":\ndata: [1],"id":2}\n\n: note\nretry: 10\nevent: endpoint\ndata: /m\n\n',
        'noise\n{"method":"ping","id":"a"}\n{"error":{"code":1},"id":"2"}\n{"id":1,"result":1}\n',
    ],
    [*_keys("id method result error"), "data:", "event:", "\r", "\n\n", "\ufeff"],
)
SECRET = "tok-51d0/c4a7"
RESULT = Samples(
    _json(
        {
            "result": {
                "content": [{"type": "text", "text": '[{"a": 1}]'}, {"type": "text", "text": "b"}]
            }
        },
        {"result": {"structuredContent": {"result": json.dumps({SECRET: [SECRET]})}}},
        {"result": {"content": [{"type": "resource", "resource": {"uri": "u", "blob": "AA"}}]}},
        {"result": {"isError": True, "content": [{"type": "text", "text": SECRET}]}},
        {"error": {"code": 1, "message": "no"}},
    ),
    [*_keys("result content type text data isError structuredContent"), SECRET, "\\\\", '\\"'],
)
SCHEMA = Samples(
    _json(
        [
            {"properties": {"a": {"type": "string", "pattern": "^(a+)+$"}}, "required": ["a"]},
            {"a": "b"},
        ],
        [
            {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"items": {"$ref": "#"}}}},
            {"a": [{}]},
        ],
        [
            {
                "properties": {
                    "a": {"anyOf": [{"enum": [1, "x"]}, {"type": ["null"]}], "default": 1}
                }
            },
            {"a": 2},
        ],
        [{"allOf": [{"properties": {"a": {"multipleOf": 2, "maximum": 3}}}], "not": {}}, {"a": 5}],
    ),
    _keys(
        "$ref $id $schema $defs # type object array oneOf allOf if then const enum items "
        "prefixItems required properties patternProperties unevaluatedProperties description"
    ),
)
PAGING = Samples(
    _json(
        [{"cursor": "a"}, {"items": [{"id": 1}], "next_cursor": "b", "has_more": True}],
        [{"page": 1, "limit": 1}, {"data": {"rows": [1], "total_pages": 3, "page": 1, "total": 9}}],
        [{"offset": 0, "max_pages": 2}, {"a": [[], {}], "links": {"next": "/x?offset=2"}}],
        [
            {"items_key": "a.b", "next_key": "a.c", "more_key": "m"},
            {"a": {"b": [1], "c": 2}, "m": 1},
        ],
        [{"limit": 2}, [{"id": "a,]"}, {"id": "b"}]],
    ),
    _keys(
        "cursor page offset limit starting_after total next has_more items meta pageInfo "
        "endCursor cursor_param page_param offset_param"
    ),
)
_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
MODEL_STREAM = Samples(
    [
        "".join(
            f"data: {event}\n\n"
            for event in _json(
                {"choices": [{"delta": {"content": "é", "tool_calls": [_CALL]}}]},
                {"choices": [{"delta": {}, "finish_reason": "stop"}]},
                {"usage": {"prompt_tokens": 1, "completion_tokens": 2}},
            )
        )
        + "data: [DONE]\n\n",
        ': note\r\ndata: {"error":\r\ndata: {"message": "no", "code": 429}}\r\n\r\n',
    ],
    [*_keys("choices delta message reasoning arguments error code"), "data:", "\n\n", "\r"],
)
