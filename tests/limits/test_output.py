import pytest

from tests.limits.stubborn import assert_stopped_by, stubborn


@pytest.mark.parametrize(
    "body",
    [
        "while True:\n    print('é' * 7)",
        "print('x' * 20_000_000)",
        "import sys\nwhile True:\n    print('x', file=sys.stderr)",
    ],
)
async def test_what_fitted_is_kept(run, body):
    result = await run(stubborn(body), limits={"output": 100})
    assert_stopped_by("output", result)
    assert result.truncated
    assert 99 <= len((result.stdout + result.stderr).encode()) == result.usage.bytes_returned <= 100


async def test_the_result_shares_the_budget(run):
    result = await run("print('before')\n'x' * 92", limits={"output": 100})
    assert_stopped_by("output", result)
    assert (result.result, result.truncated) == (None, True)
    assert (await run("print('before')\n'x' * 91", limits={"output": 100})).result == "x" * 91


async def test_an_error_cannot_carry_the_data_out(run):
    result = await run("raise ValueError('x' * 1_000_000)", limits={"output": 100})
    assert result.error.kind == "exception"
    assert len(result.error.message) <= 1000
    assert len(result.stderr) <= 100
