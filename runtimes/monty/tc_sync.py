"""`async with`, `async for`, and the objects that tasks wait on.

In Monty `asyncio.run` awaits in place, also inside a task, so plain methods can wait.
"""

import asyncio

from tc_asyncio import create_task, new_key, run
from tc_core import host, stop
from tc_errors import StopAsyncIteration, arrived, guard


class Entered:
    def __init__(self, inner):
        self.inner = inner

    def __enter__(self):
        return run(self.inner.__aenter__())

    def __exit__(self, kind, error, traceback):
        if error is not None:
            error = arrived(error)
            guard(error)
            kind = type(error)
        return run(self.inner.__aexit__(kind, error, traceback))


class Iterated:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return run(self.inner.__anext__())
        except Exception as error:
            if isinstance(arrived(error), StopAsyncIteration):
                raise StopIteration from None
            raise


def iterated(source):
    return Iterated(source.__aiter__()) if hasattr(source, "__aiter__") else source


async def _queue_up(waiters):
    key = new_key()
    waiters.append(key)
    await host.ask("gate", key)


class Semaphore:
    def __init__(self, value=1):
        if value < 0:
            raise ValueError("Semaphore initial value must be >= 0")
        self._free = value
        self._waiters = []

    def locked(self):
        return self._free == 0

    async def acquire(self):
        if self._free:
            self._free -= 1
        else:
            await _queue_up(self._waiters)
        return True

    def release(self):
        if self._waiters:
            host.ask("open", self._waiters.pop(0))
        else:
            self._free += 1

    async def __aenter__(self):
        await self.acquire()

    async def __aexit__(self, kind, error, traceback):
        self.release()


class BoundedSemaphore(Semaphore):
    def __init__(self, value=1):
        Semaphore.__init__(self, value)
        self._most = value

    def release(self):
        if self._free >= self._most:
            raise ValueError("BoundedSemaphore released too many times")
        Semaphore.release(self)


class Lock(Semaphore):
    def release(self):
        if self._free:
            raise RuntimeError("Lock is not acquired.")
        Semaphore.release(self)


class Event:
    def __init__(self):
        self._set = False
        self._waiters = []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        while self._waiters:
            host.ask("open", self._waiters.pop(0))

    def clear(self):
        self._set = False

    async def wait(self):
        if not self._set:
            await _queue_up(self._waiters)
        return True


class TaskGroup:
    def __init__(self):
        self._tasks = []

    def create_task(self, value, *, name=None):
        self._tasks.append(create_task(value, name=name))
        return self._tasks[-1]

    async def __aenter__(self):
        return self

    async def __aexit__(self, kind, error, traceback):
        while error is None and self._tasks:
            tasks, self._tasks = self._tasks, []
            try:
                await asyncio.gather(*tasks)
            except Exception as failure:
                error = arrived(failure)
        if error is not None:
            stop("unsupported", f"a failure inside asyncio.TaskGroup ({repr(error)[:150]})")
