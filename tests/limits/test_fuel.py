from tests.limits.stubborn import assert_stopped_by, stubborn


async def test_a_loop_runs_out_of_fuel(run, engine):
    result = await run(stubborn("while True:\n    pass"), limits={"fuel": 200_000_000})
    assert_stopped_by("fuel", result)
    assert result.usage.fuel_estimated == (engine == "monty")


async def test_a_long_builtin_runs_out_of_fuel(wasm):
    result = await wasm(stubborn("7 ** (10**8)"), limits={"fuel": 200_000_000})
    assert_stopped_by("fuel", result)
    assert result.usage.fuel == 200_000_000


async def test_a_scripts_own_timeout_error_is_no_limit(run):
    assert (await run("raise TimeoutError('mine')")).error.kind == "exception"
