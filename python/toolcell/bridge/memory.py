"""What the bridge keeps between requests, in the store that all replicas share."""

import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from toolcell.bridge.history import Backstage, digest
from toolcell.store import Store


class Launch(Struct, frozen=True):
    """A script that a request was about to run. Its seed finds the run, whose id came later."""

    at: datetime
    seed: int


class Memory:
    """One caller's memory: `scope` stands for the tenant, subject, policy and session."""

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
        return max(found, key=lambda backstage: len(backstage.messages), default=None)

    async def note_launch(self, request: str, ttl: float) -> Launch:
        launch = Launch(datetime.now(UTC), secrets.randbits(53))
        await self._store.remember(digest(request, "launch"), msgspec.json.encode(launch), ttl)
        return launch

    async def launches(self, request: str) -> list[Launch]:
        key = digest(request, "launch")
        values = (await self._store.recall([key])).get(key, [])
        found = [msgspec.json.decode(value, type=Launch) for value in values]
        return sorted(found, key=lambda launch: launch.at)
