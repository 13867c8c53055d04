import pytest

from tests.limits.stubborn import assert_stopped_by, stubborn


@pytest.mark.parametrize(
    ("limit", "value", "body"),
    [
        ("rows", 100, "rows(101)"),
        ("rows", 100, "while True:\n    list_rows()"),
        ("tool_result", "1KiB", "text('x' * 100, 11)"),
        ("tool_result", "1KiB", "text('x' * 100, 30_000)"),
        ("tool_bytes", "1KiB", "while True:\n    text('x' * 100)"),
    ],
)
async def test_too_much_data_ends_the_run(run, limit, value, body):
    assert_stopped_by(limit, await run(stubborn(body), limits={limit: value}))


async def test_data_up_to_the_limit_is_read(run):
    assert (await run("len(rows(100))", limits={"rows": 100})).result == 100
    assert (await run("len(text('x' * 998))", limits={"tool_result": 1000})).result == 998
