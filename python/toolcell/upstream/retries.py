"""Decide when a failed request is sent again, and how long to wait first."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from toolcell.upstream.errors import ConnectionLost, NotSent, Unreachable, UpstreamError

MAX_WAITS = 3
# The longest that a server's Retry-After delays listing and reconnecting.
MAX_RETRY_AFTER = 60.0


def pause_after(error: UpstreamError | None, backoff: float) -> float:
    """The seconds before background work tries again. Jitter keeps replicas from trying at once."""
    asked = min(error.retry_after or 0, MAX_RETRY_AFTER) if error else 0
    return asked + backoff * random.uniform(0.5, 1)


async def retry_read(send: Callable[[], Awaitable[bytes]], wait_until: float = 0) -> bytes:
    """Send a read. Retry once if its connection breaks, and once if it was already closed.

    If the server asks for a wait that ends by `wait_until` (monotonic), wait and retry.
    """
    broken = reconnected = False
    waits = 0
    unanswered: UpstreamError | None = None
    while True:
        try:
            return await send()
        except UpstreamError as error:
            if isinstance(error, ConnectionLost):
                unanswered = error
            remaining = wait_until - time.monotonic()
            if (asked := error.retry_after) is not None:
                if waits == MAX_WAITS or asked > remaining:
                    raise type(unanswered or error)(str(error), retry_after=asked) from None
                waits += 1
                await asyncio.sleep(min(asked + random.uniform(0, 0.1 + asked / 10), remaining))
            elif isinstance(error, ConnectionLost) and not broken:
                broken = True
            elif isinstance(error, Unreachable) and not reconnected:
                reconnected = True
            elif unanswered and isinstance(error, NotSent):
                raise unanswered from None
            else:
                raise
