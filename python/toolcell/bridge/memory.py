"""What the bridge keeps between requests, in the store that all replicas share."""

from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from toolcell.bridge.history import Backstage, digest
from toolcell.store import Store


class Launch(Struct, frozen=True, kw_only=True):
    """A script that a request was about to run, or a run whose calls it gave to the caller."""

    at: datetime
    heard: str = ""
    """Stands for what the caller had added to the conversation since the answer's first pause."""
    seed: int | None = None
    """Finds a run that was about to start, since its id came later."""
    run: str | None = None
    pause: str | None = None
    """The key of the request that answers the calls."""


class Memory:
    """One caller's memory: `scope` stands for the tenant, subject, policy, session and user."""

    def __init__(self, store: Store, scope: str, ttl: float) -> None:
        self._store = store
        self._ttl = ttl
        self.scope = scope

    async def keep_answer(self, key: str, backstage: Backstage) -> None:
        await self._store.remember(key, msgspec.json.encode(backstage), self._ttl)

    async def answers(self, keys: Sequence[str]) -> dict[str, list[Backstage]]:
        found = await self._store.recall(keys) if keys else {}
        return {
            key: [msgspec.json.decode(value, type=Backstage) for value in values]
            for key, values in found.items()
        }

    def pause_key(self, run: str, calls: Iterable[str]) -> str:
        return digest(self.scope, "pause", run, sorted(calls))

    async def paused(self, key: str) -> Backstage | None:
        # A pause is kept twice only when a retry offered the same calls of the same run again.
        found = (await self.answers([key])).get(key, [])
        return max(found, key=lambda kept: (len(kept.messages), len(kept.queue)), default=None)

    async def note_launch(self, request: str, launch: Launch, min_ttl: float) -> None:
        value, ttl = msgspec.json.encode(launch), max(min_ttl, self._ttl)
        await self._store.remember(digest(request, "launch"), value, ttl)

    async def launches(self, requests: Iterable[str]) -> list[Launch]:
        """Those of these requests, and of the requests that resumed their runs, oldest first."""
        found: set[Launch] = set()
        seen: set[str] = set()
        while fresh := set(requests) - seen:
            seen |= fresh
            stored = await self._store.recall([digest(request, "launch") for request in fresh])
            for values in stored.values():
                found.update(msgspec.json.decode(value, type=Launch) for value in values)
            requests = [launch.pause for launch in found if launch.pause]
        return sorted(found, key=lambda launch: launch.at)
