"""One server's listing, sorted into what the policy offers and what it does not."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property

import msgspec

from toolcell.catalog.names import MAX_NAME, Spellings
from toolcell.catalog.tool import Tool
from toolcell.contract import ToolSpec
from toolcell.policy import Policy, withheld


class Shelf:
    """`python` is the server's Python name, if it has one."""

    def __init__(
        self, policy: Policy, server: str, python: str | None, listing: Sequence[ToolSpec]
    ) -> None:
        self.specs: dict[str, ToolSpec] = {}
        for spec in sorted(listing, key=lambda spec: spec.name):
            if 0 < len(spec.name) <= MAX_NAME:
                self.specs.setdefault(spec.name, spec)
        # Denied tools take part, so that a denied name never leads to an allowed look-alike.
        self.spellings = Spellings(self.specs)
        self.tools: dict[str, Tool] = {}
        self.withheld: dict[str, str] = {}
        for name, spec in self.specs.items():
            if (rule := policy.rule(server, name)) is None:
                continue
            if reason := withheld(policy, server, spec):
                self.withheld[name] = reason
                continue
            spelled = self.spellings.python.get(name)
            path = f"{python}.{spelled}" if python and spelled else None
            self.tools[name] = Tool(server, spec, rule, path)

    def wire(self, name: str) -> str | None:
        """The listed name that a wire name or a Python name stands for."""
        return name if name in self.specs else self.spellings.wire.get(name)

    @cached_property
    def digest(self) -> str:
        """Covers the order of parameters too, since positional arguments follow it."""
        digest = hashlib.sha256()
        for tool in self.tools.values():
            digest.update(json.dumps([tool.name, tool.path]).encode())
            try:
                digest.update(json.dumps(msgspec.structs.astuple(tool.spec), default=str).encode())
            except (RecursionError, ValueError):
                digest.update(json.dumps([p.wire for p in tool.parameters.listed]).encode())
        return digest.hexdigest()
