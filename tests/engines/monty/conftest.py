import pytest

from tests.engines.monty.driving import Ran, TableHost, job_of
from toolcell.engines.monty import MontyEngine


@pytest.fixture(scope="module")
async def pool():
    engine = MontyEngine()
    await engine.start()
    yield engine
    await engine.close()


@pytest.fixture
def monty(pool):
    async def run(code, host=None, **options):
        host = host or TableHost()
        return Ran(await pool.run(job_of(code, **options), host), host)

    return run
