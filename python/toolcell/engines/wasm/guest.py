"""The messages between one run and its guest. Whatever the guest sends is checked here."""

import asyncio
import random
import threading
import time
from typing import Annotated, Literal

import msgspec
from wasmtime import WasmtimeError

from toolcell.contract import Notice
from toolcell.engines.base import (
    BAD_MESSAGE,
    Delivery,
    Failure,
    Host,
    Invocation,
    Job,
    Location,
    Outcome,
    Stream,
)
from toolcell.engines.wasm import traps
from toolcell.engines.wasm.boundary import GuestStopped, Instance, Oversize
from toolcell.limits import KIB

# JSON escapes one character of the result in up to 12, and a failure has its own allowance.
_ESCAPED = 12
_REPORT = 256 * KIB
# The guest's allocator answers 0 when it is full, and a long string written there would overrun
# the guest's own stack and data. So the guest is told the size first, and makes sure of the room.
_ANNOUNCED = 64 * KIB
_BOOT_NS = 1000 * 10**9


class _GuestWait(msgspec.Struct):
    only: int | None = None
    seconds: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    peek: bool = False


class _GuestMessage(msgspec.Struct):
    start: Annotated[list[Invocation], msgspec.Meta(max_length=4096)]
    cancel: Annotated[list[int], msgspec.Meta(max_length=100_000)]
    wait: _GuestWait | None


class _GuestFailure(msgspec.Struct):
    kind: Literal["syntax", "exception", "contract", "memory", "stack"]
    message: str
    exception: str | None = None
    line: int | None = None
    traceback: str = ""


class _GuestOutcome(msgspec.Struct):
    result: str | None = None
    failure: _GuestFailure | None = None
    warnings: Annotated[tuple[Notice, ...], msgspec.Meta(max_length=5)] = ()


_read_message = msgspec.json.Decoder(_GuestMessage).decode
_read_outcome = msgspec.json.Decoder(_GuestOutcome).decode
_split_page = msgspec.json.Decoder(tuple[msgspec.Raw, msgspec.Raw]).decode
_MALFORMED = Failure(kind="exception", message=BAD_MESSAGE)


def encode_job(job: Job) -> bytes:
    """In the order that the guest's `runner.run` reads it."""
    script = job.script
    last = None if script.returns else script.last_expression
    return msgspec.json.encode(
        (
            script.code,
            None if script.source == script.code else script.source,
            last and last[0],
            job.seed,
            min(job.limits.output, 2**30),
            msgspec.Raw(job.inputs),
            job.servers,
            job.tools,
            {name: (skill.code, skill.source) for name, skill in job.skills.items()},
        )
    )


def _failure(reported: _GuestFailure) -> Failure:
    if reported.kind == "memory" or reported.kind == "stack":
        return Failure(kind="limit", limit=reported.kind, message="", line=reported.line)
    return Failure(
        kind=reported.kind,
        message=reported.message,
        exception=reported.exception,
        line=reported.line,
        traceback=reported.traceback,
    )


class Guest:
    """Implements `HostFunctions` for one run."""

    def __init__(self, job: Job, host: Host) -> None:
        self._job, self._host = job, host
        self._encoded = encode_job(job)
        self._loop = asyncio.get_running_loop()
        self._began_ns = host.now_ns
        self._random: random.Random | None = None
        self._answer = b""
        self._peeked: Delivery | None = None
        self._answered = threading.Lock()
        self._answered.acquire()
        self._waited = 0.0
        self._next: asyncio.Future[_GuestMessage | Outcome] = self._loop.create_future()
        self._outcome: Outcome | None = None
        self.stopped = False
        self.waiting = False
        self.error: Exception | None = None

    # On the sandbox's thread.

    def now_ns(self) -> int:
        return self._host.now_ns

    def elapsed_ns(self) -> int:
        return _BOOT_NS + self._host.now_ns - self._began_ns

    def entropy(self, size: int) -> bytes:
        self._random = self._random or random.Random(f"entropy {self._job.seed}")
        return self._random.randbytes(size)

    def write(self, stream: Stream, text: bytes) -> None:
        if not self._host.write(stream, text.decode()):
            raise GuestStopped

    def exchange(self, message: bytes) -> bytes:
        if not message:
            answer, self._answer = self._answer, b""
            return answer
        parsed = _read_message(message)
        began = time.perf_counter()
        self.waiting = True
        self._loop.call_soon_threadsafe(self._receive, parsed)
        self._answered.acquire()
        self.waiting = False
        self._waited += time.perf_counter() - began
        if self.stopped:
            raise GuestStopped
        if len(self._answer) > _ANNOUNCED:
            return b"%d" % len(self._answer)
        answer, self._answer = self._answer, b""
        return answer

    def execute(self, instance: Instance, location: Location) -> Outcome:
        limits, meter = self._job.limits, self._host.meter
        meter.location = location
        most = _ESCAPED * limits.output + _REPORT
        began = time.perf_counter()
        try:
            if self.stopped:
                return Outcome()
            answer = instance.run(
                self._encoded, self, memory=limits.memory, fuel=limits.fuel, most=most
            )
            reported = _read_outcome(answer)
        except WasmtimeError as trap:
            return Outcome(failure=_MALFORMED if self.error else traps.explain(str(trap)))
        except (Oversize, msgspec.DecodeError, RecursionError):
            return Outcome(failure=_MALFORMED)
        finally:
            meter.fuel = instance.fuel_used
            meter.seconds = time.perf_counter() - began - self._waited
        return Outcome(
            result=reported.result,
            failure=_failure(reported.failure) if reported.failure else None,
            warnings=tuple(Notice("never_awaited", notice.message) for notice in reported.warnings),
        )

    def finish(self, outcome: Outcome) -> None:
        self._loop.call_soon_threadsafe(self._receive, outcome)

    # On the event loop.

    def _receive(self, event: _GuestMessage | Outcome) -> None:
        if isinstance(event, Outcome):
            self._outcome = event
        if not self._next.done():
            self._next.set_result(event)

    async def serve(self) -> Outcome:
        """Answer the guest until it ends."""
        while not isinstance(event := await self._next, Outcome):
            self._next = self._loop.create_future()
            # Earlier calls are given up first, since a new one may be the retry of one of them.
            for id in event.cancel:
                self._host.cancel(id)
            cancelled = set(event.cancel)
            for invocation in event.start:
                self._host.start(invocation)
                if invocation.id in cancelled:
                    self._host.cancel(invocation.id)
            self._answer = await self._wait(event.wait) if event.wait else b"null"
            self._answered.release()
        return event

    async def _wait(self, wait: _GuestWait) -> bytes:
        host = self._host
        until = None if wait.seconds is None else host.now_ns + round(wait.seconds * 1e9)
        delivery, self._peeked = self._peeked, None
        if delivery is None or delivery.id != wait.only:
            delivery = await host.wait(wait.only, until)
        if delivery is None:
            return b"null"
        if wait.peek:
            self._peeked = delivery
            return bytes(_split_page(delivery.value)[1]) if delivery.read_ahead else b"null"
        if delivery.error:
            about = delivery.message, delivery.retry_after
            return msgspec.json.encode((delivery.id, delivery.error, about))
        return b"[%d,null,%b]" % (delivery.id, delivery.value)

    def stop(self) -> None:
        """Make every host function fail. The engine's next tick ends a guest that calls none."""
        self.stopped = True
        if self._answered.locked():
            self._answered.release()

    async def ended(self, within: float) -> bool:
        if self._outcome is None:
            self._next = self._loop.create_future()
            await asyncio.wait([self._next], timeout=within)
        return self._outcome is not None
