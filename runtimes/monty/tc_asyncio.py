"""`await` on finished values, calls that overlap, and the common part of `asyncio`."""

import asyncio
import time

from tc_core import host, stop

unawaited = {}
started = []
awaited = set()
in_flight = {}


class State:
    keys = 0


state = State()


def new_key():
    state.keys += 1
    return state.keys


def iscoroutine(value):
    return type(value).__name__ == "coroutine"


def made(value, name, line):
    if iscoroutine(value):
        unawaited[id(value)] = (value, name, line)
    return value


async def _finished(value):
    return value


def awaitable(value):
    if iscoroutine(value):
        unawaited.pop(id(value), None)
        return value
    if isinstance(value, asyncio.Task):
        awaited.add(value)
        return value
    return _finished(value)


def _report():
    for _, name, line in list(unawaited.values())[:5]:
        where = f" on line {line}" if line else ""
        host.ask("warn", "never_awaited", f"{name}(){where} was never awaited, so it did not run.")
    if [task for task in started if not task.done()]:
        host.ask("warn", "never_awaited", "A task that nothing awaited was cut off by the end.")
    for task in [task for task in started if task.done() and task.exception() is not None]:
        from tc_errors import arrived, guard

        error = arrived(task.exception())
        guard(error)
        if task not in awaited:
            host.ask("warn", "never_awaited", f"A task that nothing awaited failed: {error!r}")


host.endings.append(_report)


async def _delivered(future, line, unpack):
    answer = await future
    if answer is None:
        from tc_errors import CancelledError, raising

        raise raising(CancelledError(), line)
    return unpack(answer, line)


def start(request, unpack):
    key = new_key()
    future = host.ask("start", *request, key)
    task = asyncio.create_task(_delivered(future, request[3], unpack))
    in_flight[task] = key
    return task


def run(main, *, debug=None):
    return asyncio.run(awaitable(main))


def settle(value):
    """A statement `main()` at the top of a script, where `await main()` was meant."""
    return run(value) if iscoroutine(value) else value


async def _awaited(value):
    return await value


def create_task(value, *, name=None):
    if isinstance(value, asyncio.Task):
        return value
    task = asyncio.create_task(_awaited(awaitable(value)), name=name)
    started.append(task)
    return task


async def _outcome(value):
    try:
        return await value
    except Exception as error:
        from tc_errors import arrived, guard

        guard(error)
        return arrived(error)


def gather(*values, return_exceptions=False):
    waits = [awaitable(value) for value in values]
    if return_exceptions:
        waits = [_outcome(value) for value in waits]
    return made(asyncio.gather(*waits), "asyncio.gather", None)


async def wait(values, *, timeout=None, return_when=asyncio.ALL_COMPLETED):
    tasks = [awaitable(create_task(value)) for value in values]
    return await asyncio.wait(tasks, timeout=timeout, return_when=return_when)


async def wait_for(value, timeout):
    is_sleep = iscoroutine(value) and "external_future" in repr(value)
    task = asyncio.create_task(value) if is_sleep else awaitable(create_task(value))
    if timeout is not None and not task.done():
        await asyncio.wait([task], timeout=timeout)
        if not task.done():
            if task in in_flight:
                host.ask("cancel", in_flight[task])
            elif not is_sleep:
                stop("unsupported", "cancelling a coroutine when asyncio.wait_for times out")
            raise TimeoutError
    return await task


async def to_thread(function, /, *args, **kwargs):
    from tc_tools import later

    return await awaitable(later(function)(*args, **kwargs))


class Loop:
    def run_until_complete(self, value):
        return run(value)

    def create_task(self, value, *, name=None):
        return create_task(value, name=name)

    def run_in_executor(self, executor, function, *args):
        return create_task(to_thread(function, *args))

    def time(self):
        return time.monotonic()

    def close(self):
        pass


get_event_loop = get_running_loop = Loop


def as_completed(values):
    waiting = [awaitable(create_task(value)) for value in values]

    async def take():
        if not [task for task in waiting if task.done()]:
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        task = [task for task in waiting if task.done()][0]  # noqa: RUF015
        waiting.remove(task)
        return await task

    return iter([take() for _ in waiting])
