import pytest

from tests.limits.stubborn import assert_stopped_by, stubborn
from toolcell import Request

SMALL = {"memory": "32MiB"}


@pytest.mark.parametrize(
    "body", ["x = 'a' * 100_000_000", "x = []\nwhile True:\n    x.append('a' * 999 + str(len(x)))"]
)
async def test_memory_runs_out(run, body):
    assert_stopped_by("memory", await run(f"print('before')\n{body}", limits=SMALL))


async def test_monty_cannot_catch_it(cell):
    request = Request(code=stubborn("x = 'a' * 100_000_000"), limits=SMALL, engine="monty")
    assert_stopped_by("memory", await cell.execute(request))


async def test_on_wasm_the_cap_holds_though_the_error_is_caught(wasm):
    code = """
held = []
for _ in range(100):
    try:
        held.append(bytearray(2**20))
    except MemoryError:
        pass
count = len(held)
del held
count
"""
    assert 2 < (await wasm(code, limits=SMALL)).result < 32
    assert (await wasm(code)).result == 100


@pytest.mark.parametrize("size", [3_000_000, 12_000_000, 30_000_000])
async def test_a_result_that_does_not_fit_is_a_memory_error(wasm, size):
    result = await wasm(
        f"print('before')\nx = text('😀' + 'a' * 999, {size // 1000})", limits=SMALL
    )
    assert_stopped_by("memory", result)


async def test_a_scripts_own_memory_error_is_no_limit(run):
    assert (await run("raise MemoryError('mine')")).error.kind == "exception"
