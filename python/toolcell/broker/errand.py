"""On whose behalf, and with what, the broker acts for one attempt at a run."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from toolcell.catalog import Catalog
from toolcell.contract import Error, Grant
from toolcell.limits import Limits
from toolcell.policy import Policy
from toolcell.record import Approval, Record
from toolcell.store import Lease, Store
from toolcell.upstream import Upstreams


class Ended(Exception):
    """The run must end, with this error. A script cannot catch it."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def lease_lost(reason: str) -> Error:
    if reason == "cancelled":
        return Error("cancelled", "The run was cancelled.")
    return Error("interrupted", "The run lost its hold on the store, so it was stopped.")


class Tenure:
    """A run's row in the store and its lease on it, taken only once the run needs them."""

    def __init__(self, store: Store, record: Callable[[], Record]) -> None:
        self.store = store
        self.lease: Lease | None = None
        self.on_lost: Callable[[Error], None] = lambda error: None
        self._record = record
        self._beginning: asyncio.Task[None] | None = None

    def hold(self, lease: Lease) -> None:
        self.lease = lease
        lease.on_lost = lambda reason: self.on_lost(lease_lost(reason))

    def begin_soon(self) -> "asyncio.Task[None] | None":
        if self.lease is None and (self._beginning is None or self._beginning.done()):
            self._beginning = asyncio.create_task(self._begin())
            self._beginning.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._beginning

    async def _begin(self) -> None:
        lease = await self.store.begin(self._record())
        assert isinstance(lease, Lease)
        self.hold(lease)

    async def require(self) -> Lease:
        """Raises StoreError."""
        if self.lease is None and (beginning := self.begin_soon()):
            await asyncio.shield(beginning)
        assert self.lease is not None
        return self.lease

    async def settled(self) -> Lease | None:
        """The lease, once any attempt to take it is over."""
        if self._beginning is not None and not self._beginning.done():
            await asyncio.wait([self._beginning])
        return self.lease


class Errand(Struct, kw_only=True):
    """`policy` and `catalog` are today's, also for a run that started under others."""

    run_id: str
    origin: str
    """The run whose id the idempotency keys come from: the dry run, for one that applies it."""
    policy: Policy
    grant: Grant
    limits: Limits
    catalog: Callable[[], Catalog]
    upstreams: Upstreams
    tenure: Tenure
    find_run: Callable[[str, Grant], Awaitable[Record | None]]
    approvals: Mapping[str, Approval] = {}
    answers: Mapping[str, str] = {}
    """What the client's own tools returned, by call id."""
    offline: bool = False
    """A replay for audit: nothing but the journal may answer."""
