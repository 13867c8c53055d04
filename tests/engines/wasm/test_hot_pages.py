"""Faulting pages in ahead of a run moves its cost, and changes nothing else."""

import contextlib
import sys
from pathlib import Path

import pytest

from toolcell.engines.base import Job
from toolcell.engines.wasm import hot_pages
from toolcell.engines.wasm.boundary import NO_PAGES, Instance, Nobody, new_linker
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.guest import encode_job
from toolcell.engines.wasm.settings import new_engine
from toolcell.limits import MIB, Limits
from toolcell.script import prepare

CODE = "import random\nrows = {str(random.random()) for _ in range(200)}\n[*rows, id(rows)]"


@pytest.fixture(scope="module")
def runtime():
    engine = new_engine()
    component, build = load_runtime(engine)
    return new_linker(engine, component), component, build


def outcome(runtime, pages):
    job = encode_job(Job(script=prepare(CODE), limits=Limits(), seed=7))
    with contextlib.closing(Instance(*runtime[:2], pages)) as instance:
        return instance.run(
            job, Nobody(), memory=64 * MIB, fuel=10**9, most=MIB
        ), instance.fuel_used


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_linux_tells_which_pages_a_run_writes_and_reads(runtime):
    pages = hot_pages.hot_pages(*runtime)
    assert (len(pages), set(pages)) == (len(NO_PAGES), set(b".rw"))


def test_with_no_page_tables_to_read_no_page_is_marked(runtime, monkeypatch, tmp_path):
    monkeypatch.setattr(hot_pages, "Path", lambda _: Path(tmp_path / "absent"))
    assert hot_pages.hot_pages(*runtime[:2], "another build") == NO_PAGES


@pytest.mark.parametrize("mark", [b"w", b"r"])
def test_marks_change_neither_the_answer_nor_the_fuel_even_past_the_end_of_memory(runtime, mark):
    answer, fuel = outcome(runtime, NO_PAGES)
    assert b'"result"' in answer
    assert outcome(runtime, mark * len(NO_PAGES)) == (answer, fuel)
