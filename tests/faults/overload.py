"""Two overloads, for the tests of their outcomes and for `bench.soak` to measure."""

import asyncio
import contextlib

from toolcell.limits import MIB

HOG = """
held = []
for i in range(220):
    held.append('a' * 2**20 + str(i))
await asyncio.sleep(2)
len(held)
"""
HOG_BYTES = 220 * MIB


async def race_to_the_ceiling(server, engine, runs):
    """The answers to runs that all fill their memory at once, and the server's peak memory."""
    peak = 0
    # They sleep first, so that all are admitted while there is still room.
    code = "await asyncio.sleep(1)" + HOG
    race = asyncio.gather(*(server.submit(code, engine=engine) for _ in range(runs)))
    while not race.done():
        peak = max(peak, server.memory())
        await asyncio.wait([race], timeout=0.005)
    return await race, peak


@contextlib.asynccontextmanager
async def runaways(server, engine, runs):
    """Endless loops, which must outlast the block. Their callers then hang up."""
    loops = [
        asyncio.create_task(server.submit("while True: pass", engine=engine)) for _ in range(runs)
    ]
    try:
        await server.has_running(runs)
        yield
        assert not any(loop.done() for loop in loops)
    finally:
        for loop in loops:
            loop.cancel()
        await asyncio.wait(loops)
    await server.has_running(0)
