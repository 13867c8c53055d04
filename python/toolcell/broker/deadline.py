"""A run's timeout, which spans its attempts and leaves out their replay."""

import asyncio
import time
from collections.abc import Callable


class Deadline:
    """Replay gets an allowance of its own, so that it too is bounded."""

    def __init__(self, timeout: float, spent: float, expire: Callable[[], None]) -> None:
        self._timeout, self._spent = timeout, spent
        self._expire: Callable[[], None] | None = expire
        self._live_since: float | None = None
        self._timer = asyncio.get_running_loop().call_later(timeout, expire)

    def go_live(self) -> None:
        """The replay, if there was any, is over."""
        if self._live_since is None and self._expire:
            self._live_since = time.monotonic()
            if self._spent:
                self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(self.left, self._expire)

    @property
    def elapsed(self) -> float:
        live = 0.0 if self._live_since is None else time.monotonic() - self._live_since
        return self._spent + live

    @property
    def left(self) -> float:
        return max(self._timeout - self.elapsed, 0)

    def cancel(self) -> None:
        self._timer.cancel()
        self._expire = None
