"""The one event loop of a run. It waits on the host, and lets plain values be awaited."""

import asyncio
import heapq
import inspect
from collections.abc import Callable
from typing import Any

from _cell import calls
from _cell.report import warn

_POLL_EVERY = 64
_CLOCK_STEP = 1e-6


class Deadlock(RuntimeError):
    __module__ = "builtins"


class Loop(asyncio.BaseEventLoop):
    """Always running and re-entrant, so `asyncio.run` and top-level `await` mix in one script."""

    turns = 0

    def time(self) -> float:
        return calls.now()

    def close(self) -> None:
        pass

    def is_running(self) -> bool:
        return asyncio.current_task(self) is not None

    def _write_to_self(self) -> None:
        pass

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if asyncio.iscoroutine(coro):
            return super().create_task(coro, **options)
        task = super().create_task(_value_of(coro), **options)
        task._only_waits = True
        return task

    def run_in_executor(self, executor: object, func: Any, *args: Any) -> asyncio.Future[Any]:
        async def inline() -> Any:
            return func(*args)

        return self.create_task(inline())

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            warn("never_awaited", f"A task that nothing awaited failed: {error!r}")

    def run_until_complete(self, future: Any) -> Any:
        task = asyncio.ensure_future(future, loop=self)
        outer = asyncio.tasks._swap_current_task(self, None)
        try:
            while not task.done():
                self._run_once()
        finally:
            asyncio.tasks._swap_current_task(self, outer)
        return task.result()

    def _run_once(self) -> None:
        ready, timers = self._ready, self._scheduled
        while timers and timers[0].cancelled():
            heapq.heappop(timers)
        self.turns += 1
        if not ready or self.turns % _POLL_EVERY == 0:
            if timers:
                # The clock moves only in a wait, so wait briefly even while tasks are ready.
                due = min(max(timers[0].when() - self.time(), 0), 1e9)
                calls.poll(min(due, 0.001) if ready else due)
            elif calls.wire.waiting:
                calls.poll(0.001 if ready else None)
            elif not ready:
                raise Deadlock("the script awaits something that nothing will ever finish")
        while timers and timers[0].when() <= self.time() + _CLOCK_STEP:
            ready.append(heapq.heappop(timers))
        for _ in range(len(ready)):
            if ready and not (handle := ready.popleft()).cancelled():
                handle._run()


loop = Loop()


async def _value_of(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def awaitable(value: Any) -> Any:
    """`_tc_await`: makes a plain value awaitable."""
    return value if inspect.isawaitable(value) else _value_of(value)


def cancel_leftovers(before: set[asyncio.Task[Any]]) -> None:
    """As `asyncio.run` does at its end, except that a started tool call is left to finish."""
    left = [task for task in asyncio.all_tasks(loop) - before if not hasattr(task, "_only_waits")]
    if unfinished := [task for task in left if not task.cancelling()]:
        names = ", ".join(sorted({task.get_coro().__name__ + "()" for task in unfinished}))
        warn("never_awaited", f"Cancelled before the end, because nothing awaited it: {names}")
    for task in sorted(left, key=lambda task: task.get_name()):
        task.cancel()
    if left:
        loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))


def run(main: Any, **ignored: Any) -> Any:
    """`asyncio.run`."""
    before = asyncio.all_tasks(loop)
    result = loop.run_until_complete(main)
    cancel_leftovers(before)
    return result


def _adapted(function: Callable[..., Any], adapt: Callable[[Any], Any]) -> Callable[..., Any]:
    def adapted(first: Any, *args: Any, **kwargs: Any) -> Any:
        return function(adapt(first), *args, **kwargs)

    return adapted


def _futures(values: Any) -> list[asyncio.Future[Any]]:
    return [asyncio.ensure_future(value) for value in values]


def install() -> None:
    gather = asyncio.gather
    asyncio.gather = lambda *values, **options: gather(*map(awaitable, values), **options)
    for name in ("ensure_future", "wait_for", "shield"):
        setattr(asyncio, name, _adapted(getattr(asyncio, name), awaitable))
    for name in ("wait", "as_completed"):
        setattr(asyncio, name, _adapted(getattr(asyncio, name), _futures))
    asyncio.run = run
    asyncio.new_event_loop = asyncio.events.new_event_loop = lambda: loop
    asyncio.set_event_loop(loop)
    asyncio.events._set_running_loop(loop)
