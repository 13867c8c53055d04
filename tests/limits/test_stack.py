import pytest

from tests.limits.stubborn import assert_stopped_by, stubborn


async def test_endless_recursion(run):
    assert_stopped_by("stack", await run("print('before')\ndef f():\n    return f()\nf()"))


@pytest.mark.parametrize(
    "code",
    [
        "json.loads('[' * 1_000_000)",
        "import sys\nsys.setrecursionlimit(10**8)\nf = lambda n: list(map(f, [n]))\nf(1)",
    ],
)
async def test_deep_c_recursion_does_not_reach_the_host(wasm, code):
    assert_stopped_by("stack", await wasm(f"print('before')\n{code}"))


async def test_overflowing_the_wasm_stack_cannot_be_caught(wasm):
    body = "x = ()\nfor _ in range(2_000_000):\n    x = (x,)\nhash(x)"
    assert_stopped_by("stack", await wasm(stubborn(body)))
    assert (await wasm("1 + 1")).result == 2


@pytest.mark.parametrize("code", ["(" * 50_000, "[" * 20_000 + "]" * 20_000, "-" * 100_000 + "1"])
async def test_a_script_too_deep_to_parse_is_an_error(run, code):
    assert (await run(code)).error.kind in ("syntax", "limit")
