"""Scripts such as a model writes, each beside what native CPython prints for it."""

from pathlib import Path

import pytest

CORPUS = sorted((Path(__file__).parents[1] / "corpus").glob("*.py"))


def test_the_corpus_is_there():
    assert len(CORPUS) > 40


@pytest.mark.parametrize("path", CORPUS, ids=lambda path: path.stem)
async def test_a_script_never_differs_in_silence(run, engine, path):
    result = await run(path.read_text("utf-8"))
    expected = path.with_suffix(".out").read_text("utf-8")
    if engine == "monty":
        if result.error:
            assert result.error.kind == "unsupported"
            assert "wasm" in f"{result.error.message} {result.error.hint}".lower()
            return
        if any(warning.kind == "engine_difference" for warning in result.warnings):
            return
        if path.stem == "set_of_ids":  # Only the order of the set may differ.
            assert sorted(result.stdout) == sorted(expected)
            return
    assert (result.error, result.stdout, result.warnings) == (None, expected, [])
