"""One policy at work: its servers, its skills and the catalog that they make."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from toolcell.catalog import Catalog
from toolcell.contract import ToolSpec
from toolcell.policy import Policy, PolicyError
from toolcell.script import SkillError, load_skills, prepare
from toolcell.upstream import Upstreams

prepare_skill = lru_cache(maxsize=512)(prepare)


class Toolbox:
    """Raises PolicyError if a skill does not load."""

    def __init__(self, policy: Policy, relist: float, on_change: Callable[[str], None]) -> None:
        self.policy = policy
        self.upstreams = Upstreams(policy, relist=relist, on_change=self._changed)
        self._on_change = on_change
        self._catalogs: dict[bool, Catalog] = {}
        try:
            self._skills = load_skills(policy.skills) if policy.skills else ()
        except SkillError as error:
            raise PolicyError(str(error)) from None

    def _changed(self) -> None:
        self._catalogs.clear()
        self._on_change(self.policy.name)

    def catalog(self, *, read_only: bool, client_tools: Sequence[ToolSpec] = ()) -> Catalog:
        if (catalog := self._catalogs.get(read_only)) is None:
            catalog = self._catalogs[read_only] = Catalog(
                self.policy, self.upstreams.listings, self._skills, read_only=read_only
            )
        return catalog.with_client(client_tools) if client_tools else catalog

    def view(self, *, read_only: bool, client_tools: Sequence[ToolSpec]) -> Callable[[], Catalog]:
        """One run's catalog, kept current."""
        if not client_tools:
            return lambda: self.catalog(read_only=read_only)
        widen = lru_cache(maxsize=1)(lambda catalog: catalog.with_client(client_tools))
        return lambda: widen(self.catalog(read_only=read_only))
