"""Waiting for something that another process does."""

import asyncio
import inspect


async def until(condition, within=30):
    """The first true value of `condition()`, which may be a coroutine function."""
    async with asyncio.timeout(within):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            await asyncio.sleep(0.02)


async def shop_stats(cell, *, reset=False):
    """The shop server's own count of slow calls."""
    return (await cell.execute(f"mcp.shop.stats(reset={reset})")).result
