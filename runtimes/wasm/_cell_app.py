"""The exports. What this module imports is in the snapshot that each run starts from."""

import random

import wit_world
from _cell import ambient, heap, library, runner

library.keep_standard_library()
runner.install()
for _ in range(8):  # Lets CPython specialise the bytecode of the common path.
    runner.rehearse()

# componentize-py reseeds `random` on the first call, slowly. Each run seeds it anyway.
_seed, random.seed = random.seed, lambda: None


class WitWorld(wit_world.WitWorld):
    def warm(self, unused: str) -> str:
        random.seed = _seed
        ambient.connect(wit_world.stdout, wit_world.stderr)
        runner.rehearse()
        return ""

    def run(self, job: str) -> str:
        return runner.run(job)


heap.settle()
