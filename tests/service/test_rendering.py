"""A result as a model reads it."""

from toolcell import render
from toolcell.contract import ToolSpec


async def test_an_error_is_said_once_with_its_line(run):
    text = render(await run("print('so far')\nx = 1 / 0"))
    assert text.startswith("so far\n")
    assert "x = 1 / 0" in text
    assert text.count("ZeroDivisionError") == 1
    assert "Error (exception, line 2)" in text


async def test_a_write_that_failed_is_told_from_one_that_never_left(run):
    assert "shop.refund (not sent)" in render(await run("refund('a', [])"))
    assert "shop.failing_write (failed)" in render(await run("failing_write()"))


async def test_after_a_failure_the_clients_calls_are_listed(cell):
    paused = await cell.execute("charge()\n1 / 0", client_tools=[ToolSpec(name="charge")])
    failed = await cell.answer(paused.id, {paused.pending[0].call_id: "done"})
    assert render(failed).endswith("changes something: charge")
