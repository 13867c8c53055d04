"""A guest that has taken over our code in the sandbox gains nothing by it."""

from tests.fuzz.generators import guests
from tests.fuzz.rig import Rig
from tests.fuzz.targets.scripts import Trial


def _fuzz(campaign, engine, cases):
    with Rig(campaign) as rig:
        trial = Trial(rig)
        rig.explore(cases, lambda case: trial.run(case, engine))


def fuzz_wasm(campaign):
    _fuzz(campaign, "wasm", guests.wasm())


def fuzz_monty(campaign):
    _fuzz(campaign, "monty", guests.monty())
