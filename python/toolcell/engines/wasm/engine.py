"""The Wasm engine: a fresh instance, on a thread of its own, for each run."""

import asyncio
import contextlib

from toolcell.engines.base import EngineUnavailable, Host, Job, Outcome
from toolcell.engines.wasm.boundary import Instance, new_linker
from toolcell.engines.wasm.cache import load_runtime
from toolcell.engines.wasm.guest import Guest
from toolcell.engines.wasm.settings import new_engine
from toolcell.engines.wasm.threads import Threads
from toolcell.record import Sandbox

_VERSION = "CPython 3.14.0"
_UPKEEP = 0.05
_TICK = 0.01


class WasmEngine:
    """Implements `Engine`."""

    def __init__(self) -> None:
        self._engine = new_engine()
        self._starting = asyncio.Lock()
        self._sandbox: Sandbox | None = None
        self._threads: Threads | None = None
        self._guests: set[Guest] = set()
        self._upkeep: asyncio.TimerHandle | None = None

    async def start(self) -> Sandbox:
        if self._sandbox is None:
            async with self._starting:
                if self._sandbox is None:
                    component, build = await asyncio.to_thread(load_runtime, self._engine)
                    linker = new_linker(self._engine, component)
                    self._threads = Threads(lambda: Instance(linker, component))
                    self._sandbox = Sandbox("wasm", _VERSION, build)
        return self._sandbox

    async def run(self, job: Job, host: Host) -> Outcome:
        if self._threads is None:
            raise EngineUnavailable("the Wasm engine has not been started")
        guest = Guest(job, host)
        self._threads.submit(guest)
        self._guests.add(guest)
        if self._upkeep is None:
            self._upkeep = asyncio.get_running_loop().call_later(_UPKEEP, self._keep_up)
        try:
            return await guest.serve()
        except BaseException:
            await self._stop(guest)
            raise
        finally:
            self._guests.discard(guest)

    async def _stop(self, guest: Guest) -> None:
        guest.stop()
        ended = False
        while not ended:
            # A tick makes every running guest take the GIL, so there is none until one must stop.
            # It is repeated because a guest that was handling the one before can miss it.
            self._engine.increment_epoch()
            with contextlib.suppress(asyncio.CancelledError):
                ended = await guest.ended(within=_TICK)

    def _keep_up(self) -> None:
        self._upkeep = None
        if self._threads is not None:
            self._threads.demote_long_runs()
            self._threads.replenish()
            if self._guests:
                self._upkeep = asyncio.get_running_loop().call_later(_UPKEEP, self._keep_up)

    def pids(self) -> tuple[int, ...]:
        return ()

    async def close(self) -> None:
        threads, self._threads, self._sandbox = self._threads, None, None
        if self._upkeep is not None:
            self._upkeep.cancel()
            self._upkeep = None
        for guest in self._guests:
            guest.stop()
        self._engine.increment_epoch()
        if threads is not None:
            await asyncio.to_thread(threads.close)
