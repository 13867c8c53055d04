"""A data-handling script prints on Wasm and on Monty what it prints on this CPython."""

import copy
import functools
import io

from tests.fuzz.generators import programs
from tests.fuzz.oracles.runs import listed_gap
from tests.fuzz.rig import ENGINES, Rig
from toolcell import Request


def _native(code, inputs):
    """Safe outside a sandbox: the grammar holds nothing that does I/O or fails to end."""
    printed = io.StringIO()
    exec(code, {"inputs": copy.deepcopy(inputs), "print": functools.partial(print, file=printed)})
    return printed.getvalue()


def fuzz(campaign):
    with Rig(campaign) as rig:
        cell = rig.enter(rig.cell('[limits]\noutput = "1MiB"'))

        async def check(case):
            code, inputs = case
            expected = _native(code, inputs)
            for engine in ENGINES:
                result = await cell.execute(Request(code=code, engine=engine, inputs=inputs))
                got = result.stdout, result.error
                if got == (expected, None):
                    campaign.saw(f"{engine} agrees")
                elif engine == "monty" and (gap := listed_gap(result)):
                    campaign.saw(f"monty says: {gap}")
                else:
                    raise AssertionError(f"differs: {engine} gave {got}, not {expected!r}\n{code}")

        rig.explore(programs.cases, check)
