"""Whole scripts, on both engines, against the reference servers written in TypeScript."""

import json
from pathlib import Path

import pytest

from toolcell.contract import Request
from toolcell.policy import parse_policy
from toolcell.service import Settings, Toolcell

pytestmark = pytest.mark.node

PACKAGES = Path(__file__).parents[1] / "node" / "node_modules" / "@modelcontextprotocol"


def command(package, *arguments):
    program = PACKAGES / package / "dist" / "index.js"
    assert program.exists(), "run `npm install` in tests/node"
    return json.dumps(["node", str(program), *map(str, arguments)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files").resolve()


@pytest.fixture(scope="module")
async def service(folder, tmp_path_factory):
    state = tmp_path_factory.mktemp("state")
    policy = parse_policy(
        f"""
        version = 1
        [limits]
        tool_result = "1MiB"

        [servers.everything]
        command = {command("server-everything", "stdio")}
        env = {{ API_TOKEN = "${{API_TOKEN}}" }}
        read = ["echo", "get-sum", "get-env", "get-tiny-image", "get-structured-content"]

        [servers.files]
        command = {command("server-filesystem", folder)}
        read = ["read_text_file", "directory_tree"]
        write = ["write_file"]
        tools.write_file.approval = false

        [servers.memory]
        command = {command("server-memory")}
        env = {{ MEMORY_FILE_PATH = {json.dumps(str(state / "memory.jsonl"))} }}
        read = ["open_nodes"]
        write = ["create_*"]
        tools."create_*".approval = false
        """,
        env={"API_TOKEN": "planted-0123456789"},
    )
    async with Toolcell(policy, Settings(store=f"sqlite:///{state}/runs.db")) as cell:
        yield cell


@pytest.fixture(params=["wasm", "monty"])
def run(request, service):
    async def run(code, **inputs):
        inputs["engine"] = request.param
        return await service.execute(Request(code=code, engine=request.param, inputs=inputs))

    return run


async def test_everything_server(run):
    result = await run(
        """
        image = [b for b in mcp.everything.get_tiny_image() if b["type"] == "image"][0]
        {
            "sum": mcp.everything.get_sum(2, 3),
            "echo": call_tool("everything.echo", {"message": "é😀"}),
            "image": [image["mime_type"], image["data"][:5]],
            "weather": sorted(get_structured_content(location="Chicago")),
            "token": get_env()["API_TOKEN"],
        }
        """
    )
    assert result.error is None
    assert result.result == {
        "sum": "The sum of 2 and 3 is 5.",
        "echo": "Echo: é😀",
        "image": ["image/png", "iVBOR"],
        "weather": ["conditions", "humidity", "temperature"],
        "token": "[masked]",
    }


async def test_filesystem_server(run, folder):
    result = await run(
        """
        path = inputs["folder"] + "/" + inputs["engine"] + ".txt"
        mcp.files.write_file(path=path, content="one\\ntwo\\n")
        tree = json.loads(mcp.files.directory_tree(inputs["folder"], excludePatterns=[])["content"])
        try:
            mcp.files.read_text_file(path + ".missing")
        except ToolError as error:
            missing = "ENOENT" in str(error)
        listed = inputs["engine"] + ".txt" in [entry["name"] for entry in tree]
        [mcp.files.read_text_file(path, head=1)["content"], listed, missing]
        """,
        folder=str(folder),
    )
    assert result.error is None
    assert result.result == ["one", True, True]


async def test_an_oversize_file_ends_only_its_own_run(run, folder):
    (folder / "large.txt").write_text("x" * 5_000_000)
    (folder / "small.txt").write_text("x")
    code = "mcp.files.read_text_file(inputs['path'])['content']"
    assert (await run(code, path=str(folder / "large.txt"))).error.limit == "tool_result"
    assert (await run(code, path=str(folder / "small.txt"))).result == "x"


async def test_memory_server(run):
    result = await run(
        """
        a, b = inputs["engine"] + "-a", inputs["engine"] + "-b"
        create_entities([{"name": n, "entityType": "part", "observations": []} for n in (a, b)])
        create_relations([{"from": a, "to": b, "relationType": "holds"}])
        [(r["from"] == a, r["relationType"]) for r in open_nodes([a, b])["relations"]]
        """
    )
    assert result.error is None
    assert result.result == [[True, "holds"]]
    assert [call.access for call in result.calls] == ["write", "write", "read"]
