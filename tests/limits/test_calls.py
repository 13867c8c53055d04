import pytest

from tests.limits.stubborn import assert_stopped_by, stubborn


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n    add(1, 1)",
        "while True:\n    try: call_tool('no' + 'ne.x')\n    except Exception: pass",
        "await asyncio.gather(*[add(1, 1) for _ in range(50)])",
    ],
)
async def test_tool_calls(run, body):
    result = await run(stubborn(body), limits={"tool_calls": 3})
    assert_stopped_by("tool_calls", result)
    assert len(result.calls) == result.usage.tool_calls == 3


async def test_helpers_are_bounded_too(run):
    body = "while True:\n    search_tools('x')"
    assert_stopped_by("tool_calls", await run(stubborn(body), limits={"tool_calls": 3}))


async def test_writes(run, shop):
    result = await run(stubborn("while True:\n    refund('a', 1)"), limits={"writes": 2})
    assert_stopped_by("writes", result)
    assert len(shop.writes()) == result.usage.writes == 2


async def test_gathered_writes(run, shop):
    body = "await asyncio.gather(*[refund('a', 1) for _ in range(9)])"
    result = await run(stubborn(body), limits={"writes": 2})
    assert_stopped_by("writes", result)
    assert len(shop.writes()) == sum(call.status == "ok" for call in result.calls) <= 2


@pytest.mark.parametrize(
    "argument", ["'x' * 2_000_000", "'\\ud800'", "json.loads('[' * 150 + ']' * 150)"]
)
async def test_arguments_past_a_bound_are_not_sent(wasm, argument):
    result = await wasm(f"echo({argument})")
    assert (result.error.kind, result.usage.bytes_read) == ("tool", 0)


async def test_calls_that_were_given_up_hold_no_memory(wasm):
    code = """
for _ in range(12):
    try:
        await asyncio.wait_for(slow(60, "x" * 900_000), 0.01)
    except TimeoutError:
        print(end=".")
"""
    assert (await wasm(code, limits={"memory": "40MiB"})).stdout == "." * 12
