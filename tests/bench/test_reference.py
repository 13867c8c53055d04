import json

import aiohttp
import msgspec
import pytest

from bench.tau2.commands import run
from bench.tau2.data import IN_CHECKOUT, Data
from bench.tau2.hosting import hosted, service
from bench.tau2.server import create_app, retail_policy
from bench.tau2.tools import work_out
from tests.bench import sample
from toolcell import Request

CANCEL = "mcp.retail.cancel_pending_order('#P', 'no longer needed')['status']"


async def test_a_checkout_as_shipped_runs_on_each_engine_and_transport(tmp_path, capsys):
    sample.write(tmp_path / IN_CHECKOUT)
    assert await run(["reference", "--data", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "does not check" in out
    assert out.count("| 4 of 4 | 4 | 1 | 4 |") == 4


async def test_each_difference_from_the_expected_file_is_named(data, retail, capsys):
    outcomes = msgspec.to_builtins([work_out(retail, task) for task in Data(data).tasks()])
    cancel, _, swap, _ = outcomes
    cancel["actions"][0]["error"] = "No such user"
    swap["changes"][-1]["record"]["payment_history"][-1]["amount"] = 0.2
    (data / "expected.json").write_text(json.dumps(outcomes))
    assert await run(["reference", f"--data={data}", "--engine=wasm", "--transport=http"]) == 1
    out, err = capsys.readouterr()
    assert "| 2 of 4 |" in out
    assert "task cancel: call 1: expected" in err
    assert "task swap: orders/#P differs" in err


async def test_sessions_are_private_bounded_and_required(retail):
    async with (
        hosted(create_app(retail)) as url,
        service(retail_policy(url)) as (cell, _),
        aiohttp.ClientSession(url) as http,
    ):

        async def cancel(session):
            result = await cell.execute(Request(code=CANCEL, session=session))
            return result.result or result.error.message

        assert "give the run a session" in await cancel(None)
        assert [await cancel("a"), await cancel("b/1")] == ["cancelled"] * 2
        assert "Non-pending order" in await cancel("a")
        assert "limit of 2 sessions" in await cancel("c")
        async with http.delete("/sessions/b/1", headers={"Host": "shop.example"}) as response:
            assert response.status == 400
        async with http.delete("/sessions/b/1") as response:
            assert [change["key"] for change in await response.json()] == ["#P"]
        async with http.get("/sessions/b/1") as response:
            assert response.status == 404
        assert await cancel("c") == "cancelled"


def test_files_saved_on_windows_are_the_same_data(data):
    clean = Data(data).digest()
    for path in data.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Data(data).digest() == clean
    assert [task.id for task in Data(data).tasks("test")] == ["swap", "ask"]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("db.json", None, [], "has no db.json"),
        ("db.json", b'{"flights": {}}', [], "missing required field `products`"),
        ("tasks.json", None, [], "tasks.json: No such file"),
        ("tasks.json", "[]".encode("utf-16"), [], "not UTF-8"),
        ("tasks.json", b"[]", [], "no task to run"),
        ("expected.json", b"[]", ["--tasks", "ask"], "expected.json has no task ask"),
        ("policy.md", None, ["--tasks", "7"], "no task '7'"),
        ("policy.md", None, ["--split", "dev"], "no split 'dev': there are test"),
    ],
)
async def test_bad_data_gets_one_line(data, capsys, name, content, options, message):
    (data / name).unlink(missing_ok=True)
    if content:
        (data / name).write_bytes(content)
    assert await run(["reference", f"--data={data}", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
