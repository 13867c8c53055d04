"""Remembers which sources of `[[flows]]` a session has called."""

from collections.abc import Iterable, Set

from toolcell.broker.errand import Errand
from toolcell.broker.journal import Journal
from toolcell.record import digest


class Flows:
    """Without a session, the run is the scope. Methods raise StoreError."""

    def __init__(self, errand: Errand, journal: Journal) -> None:
        self._errand = errand
        self._journal = journal

    def _scope(self) -> str | None:
        session = self._journal.request.session
        return session and digest(self._errand.grant.tenant, self._errand.policy.name, session)

    async def sources_for(self, server: str, tool: str) -> Set[str]:
        """What has been called, as far as it bears on a call to this tool."""
        if self._errand.policy.flows_into(server, tool) and (scope := self._scope()):
            return await self._errand.tenure.store.sources(scope) | self._journal.sources
        return self._journal.sources

    async def mark(self, sources: Iterable[str]) -> None:
        """Must return before a call to these sources is sent, or their data is shown."""
        if new := set(sources) - self._journal.sources:
            if scope := self._scope():
                await self._errand.tenure.store.mark_sources(scope, sorted(new))
            self._journal.sources |= new
