"""Works on records in the store, with no service running."""

import getpass
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from toolcell.cli import local
from toolcell.cli.desk import Action
from toolcell.cli.failures import Failure
from toolcell.contract import OWNER, Decision, Refused, Result
from toolcell.record import Filter, Listing, Record
from toolcell.service import Toolcell

T = TypeVar("T")


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None


class StoreDesk:
    """Implements `Desk`. Tool servers are started only for a run that goes on."""

    def __init__(
        self, policy: Path | None, store: str | None, tenant: str | None, flags: Sequence[str]
    ) -> None:
        self.flags = flags
        self._policy, self._settings = policy, local.briefly(store)
        self._grant = replace(OWNER, tenant=tenant, subject=_user())
        local.log_little()

    def _offline(self, work: Callable[[Toolcell], Awaitable[T]], *, secrets: bool = False) -> T:
        cell = Toolcell(local.policies_at(self._policy, secrets=secrets), self._settings)

        async def with_store() -> T:
            try:
                await cell.store.open()
                return await work(cell)
            except Refused as refused:
                if refused.status == 404:
                    where = "see --store, --tenant and --url"
                    raise Failure(f"{refused} in {cell.store.name}; {where}") from None
                raise
            finally:
                await cell.close()

        return local.complete(with_store())

    def _policy_of(self, run: str) -> str:
        name = self.get(run).request.policy
        if name is None or name not in local.policies_at(self._policy, secrets=False):
            raise Failure(f"the run needs its policy: pass --policy with the path of {name}.toml")
        return name

    def _online(self, run: str, work: Callable[[Toolcell], Awaitable[Result]]) -> Result:
        name = self._policy_of(run)
        policy = local.policies_at(self._policy)[name]

        async def with_servers() -> Result:
            async with local.started({name: policy}, self._settings) as cell:
                local.warn_of_servers(cell)
                return await work(cell)

        return local.complete(with_servers())

    def find(self, wanted: Filter) -> Listing:
        return self._offline(lambda cell: cell.list(wanted, grant=self._grant))

    def get(self, run: str) -> Record:
        return self._offline(lambda cell: cell.get(run, grant=self._grant))

    def resume(self, run: str, decisions: Sequence[Decision]) -> Result:
        return self._online(run, lambda cell: cell.resume(run, decisions, grant=self._grant))

    def act(self, run: str, action: Action) -> Result:
        if action == "cancel":
            return self._offline(lambda cell: cell.cancel(run, grant=self._grant))
        if action == "apply":
            return self._online(run, lambda cell: cell.apply(run, grant=self._grant))
        self._policy_of(run)
        return self._offline(lambda cell: cell.replay(run, grant=self._grant), secrets=True)
