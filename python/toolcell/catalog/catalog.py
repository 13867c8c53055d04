"""Everything that one caller may call, and which tool a name in a script refers to."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal

import msgspec

from toolcell.catalog import reference
from toolcell.catalog.names import MAX_NAME, Spellings, closest, may_be_bare, plain
from toolcell.catalog.search import SearchIndex
from toolcell.catalog.stubs import write_stubs
from toolcell.catalog.tool import Entry, Offer, Routine, Tool, to_entry
from toolcell.contract import Skill, ToolSpec, Via
from toolcell.policy import CLIENT, Policy, withheld
from toolcell.record import digest

Cause = Literal["denied", "missing", "ambiguous", "down"]


_MAX_MATCHES = 50


class NoSuchTool(Exception):
    """A name leads to no tool that may be called. `server` and `tool` are a best effort."""

    def __init__(
        self, message: str, *, cause: Cause, server: str, tool: str, hint: str | None = None
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.server = server
        self.tool = tool
        self.hint = hint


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
        parts = []
        for tool in self.tools.values():
            parts.append(json.dumps([tool.name, tool.path]))
            try:
                parts.append(json.dumps(msgspec.structs.astuple(tool.spec), default=str))
            except (RecursionError, ValueError):
                parts.append(json.dumps([p.wire for p in tool.parameters.listed]))
        return digest(*parts)


class Catalog:
    """A policy's view of its servers' listings. A server that has no listing is down."""

    def __init__(
        self,
        policy: Policy,
        listings: Mapping[str, Sequence[ToolSpec]],
        skills: Sequence[Skill] = (),
        *,
        read_only: bool = False,
    ) -> None:
        self.policy = policy
        self.read_only = read_only
        self.skills: Mapping[str, Skill] = {s.name: s for s in sorted(skills, key=lambda s: s.name)}
        self._names = sorted({*policy.servers, *({CLIENT} & listings.keys())})
        self._spellings = Spellings({*policy.servers, CLIENT})
        self._shelves = {
            server: Shelf(policy, server, self._spellings.python.get(server), listings[server])
            for server in self._names
            if server in listings
        }
        self.servers: Mapping[str, str] = {
            python: server
            for python, server in sorted(self._spellings.wire.items())
            if server in self._names
        }
        self._resolved: dict[tuple[str, str], Tool] = {}

    def with_client(self, specs: Sequence[ToolSpec]) -> "Catalog":
        """This catalog plus the tools that a caller runs itself, as the server `client`."""
        listings = {CLIENT: specs} if specs else {}
        wider = Catalog(self.policy, listings, [*self.skills.values()], read_only=self.read_only)
        shelves = self._shelves | wider._shelves
        wider._shelves = {server: shelves[server] for server in wider._names if server in shelves}
        return wider

    def _shows(self, tool: Tool) -> bool:
        return not self.read_only or tool.rule.access == "read"

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        """What the reference shows, by server and name."""
        allowed = (tool for shelf in self._shelves.values() for tool in shelf.tools.values())
        return tuple(filter(self._shows, allowed))

    @cached_property
    def _flat(self) -> dict[str, list[Tool]]:
        """Tools by wire name and by Python name. Writes count, so no mode changes a meaning."""
        flat: dict[str, list[Tool]] = {}
        for shelf in self._shelves.values():
            for name, tool in shelf.tools.items():
                for spelling in {name, shelf.spellings.python.get(name, name)}:
                    flat.setdefault(spelling, []).append(tool)
        return flat

    @cached_property
    def _actions(self) -> dict[str, Tool]:
        return {
            name: tools[0]
            for name, tools in sorted(self._flat.items())
            if len(tools) == 1 and name in self._shelves[tools[0].server].spellings.wire
        }

    @cached_property
    def bare(self) -> Mapping[str, Tool]:
        """Tools that need no prefix. Hidden writes are here too, to be refused by name."""
        return {
            name: tool
            for name, tool in self._actions.items()
            if may_be_bare(name) and name not in self.skills
        }

    @cached_property
    def digest(self) -> str:
        """Changes whenever what a script can call does."""
        servers = {server: shelf.digest for server, shelf in self._shelves.items()}
        # Skills are encoded first, since `digest` would ignore the order of their parameters.
        return digest(self.policy.digest, self.read_only, servers, msgspec.json.encode(self.skills))

    def resolve(self, via: Via, name: str) -> Tool:
        """The tool that a script named. Raises NoSuchTool."""
        tool = self._resolved.get((via, name))
        if tool is None:
            tool = self._resolved[via, name] = self._resolve(via, name)
        return tool

    def _resolve(self, via: Via, name: str) -> Tool:
        if len(name) > 3 * MAX_NAME:
            raise self._refusal("denied", "", name, "is too long to be a tool")
        if via not in ("mcp", "exact"):
            return self._unqualified(name)
        places = [*self._places(name)]
        if via == "exact" and name.startswith("mcp."):
            places += self._places(name[4:])
        for server, rest in places:
            shelf = self._shelves.get(server)
            if shelf is None or shelf.wire(rest):
                return self._on_server(server, rest)
        if via == "exact" and (name in self._flat or "." not in name):
            return self._unqualified(name)
        if places:
            return self._on_server(*places[0])
        server, _, rest = (name.removeprefix("mcp.") if via == "exact" else name).partition(".")
        known = plain(", ".join(self.servers), 200) or "none"
        raise self._refusal("denied", server, rest, f"is on no known server (servers: {known})")

    def _places(self, name: str) -> Iterator[tuple[str, str]]:
        """Each way to read `name` as a server and a tool. Either may hold dots."""
        for spelling, server in (
            *zip(self._names, self._names, strict=True),
            *self.servers.items(),
        ):
            if name.startswith(f"{spelling}."):
                yield server, name[len(spelling) + 1 :]

    def _on_server(self, server: str, name: str) -> Tool:
        shelf = self._shelves.get(server)
        if shelf is None:
            # A Python name may stand for a wire name that only the listing would tell.
            guesses = (name, name.replace("_", "-"), name.replace("_", "."), name.strip("_"))
            if any(self.policy.rule(server, guess) for guess in guesses):
                problem = "cannot be called now: its server is not reachable"
                raise self._refusal("down", server, name, problem, "Try again later.")
        elif (wire := shelf.wire(name)) is not None:
            if wire in shelf.tools:
                return shelf.tools[wire]
            name = wire
            if wire in shelf.withheld:
                problem = f"is withheld: {plain(shelf.withheld[wire], 200)}"
                raise self._refusal("denied", server, name, problem)
        elif rivals := [w for w in shelf.spellings.contested.get(name, ()) if w in shelf.tools]:
            raise self._ambiguous(server, name, (shelf.tools[wire] for wire in rivals))
        elif self.policy.rule(server, name):
            raise self._refusal("missing", server, name, "does not exist")
        raise self._refusal("denied", server, name, "is not a tool that the policy allows")

    def _unqualified(self, name: str) -> Tool:
        tools = self._flat.get(name, [])
        if len(tools) > 1:
            raise self._ambiguous("", name, tools)
        if tools:
            return tools[0]
        allowing = [server for server in self._names if self.policy.rule(server, name)]
        down = [server for server in allowing if server not in self._shelves]
        listing = [
            server
            for server, shelf in self._shelves.items()
            if shelf.wire(name) or name in shelf.spellings.contested
        ]
        if servers := down or listing or allowing:
            return self._on_server(servers[0], name)
        raise self._refusal("denied", "", name, "is not a tool that the policy allows")

    def _ambiguous(self, server: str, name: str, tools: Iterable[Tool]) -> NoSuchTool:
        choices = " or ".join([tool.call_name for tool in tools if self._shows(tool)][:5])
        hint = f"Use {choices}." if choices else None
        return self._refusal("ambiguous", server, name, "could mean more than one tool", hint)

    def _refusal(
        self, cause: Cause, server: str, tool: str, problem: str, hint: str | None = None
    ) -> NoSuchTool:
        server, tool = plain(server, MAX_NAME), plain(tool, MAX_NAME)
        if hint is None and (near := self._nearest(tool or server, server)):
            hint = f"Did you mean {near.signature}?"
        name = plain(".".join(filter(None, (server, tool))), 120)
        return NoSuchTool(f"{name} {problem}", cause=cause, server=server, tool=tool, hint=hint)

    @cached_property
    def _offers(self) -> tuple[Offer, ...]:
        return (*map(Routine, self.skills.values()), *self.tools)

    def _nearest(self, name: str, server: str = "") -> Offer | None:
        server = closest(server, self._names) or ""
        offers = {offer.name: offer for offer in reversed(self._offers)}
        local = {offer.name: offer for offer in self._offers if offer.server == server}
        if name not in offers and (near := closest(name, local)):
            return local[near]
        near = closest(name, offers)
        return None if near is None else local.get(near, offers[near])

    def nearest(self, name: str) -> str | None:
        """What an undefined name probably meant, spelled so that a script can use it."""
        if name in self.servers:
            return f"mcp.{name}"
        for python, server in self.servers.items():
            if name.startswith(f"{python}_") and (
                near := self._nearest(name[len(python) :], server)
            ):
                return near.call_name
        near = self._nearest(name)
        return near.call_name if near else None

    def reference(self, budget: int = reference.BUDGET) -> str:
        """Every signature if they fit in `budget` bytes, or else an index."""
        return reference.whole(self._offers, budget) or reference.index(self._offers, budget)

    @cached_property
    def _instructions(self) -> str:
        return reference.instructions(self._offers, self.policy, self.bare)

    def instructions(self) -> str:
        """How to write a script, then the reference: the description of `execute_python`."""
        return self._instructions

    @cached_property
    def _index(self) -> SearchIndex:
        return SearchIndex(self._offers)

    def _matches(self, query: str, limit: int) -> list[Offer]:
        found = self._index.search(query, limit)
        if not found and (near := self._nearest(query)):
            return [near]
        return found

    def search(self, query: str, limit: int = 8) -> str:
        """The reference lines of the best matches. A blank query gives the reference."""
        if not query.strip():
            return self.reference()
        if found := self._matches(query, min(max(limit, 1), _MAX_MATCHES)):
            return "\n".join(map(reference.line, found))
        return f"No tool matches.\n{reference.index(self._offers, 1000)}"

    def describe(self, name: str) -> str:
        """All that is known of one tool or skill. Raises NoSuchTool."""
        if skill := self.skills.get(name.removeprefix("skills.")):
            return reference.page(Routine(skill))
        tool = self._resolve("exact", name.removeprefix("actions."))
        if not self._shows(tool):
            raise self._refusal("denied", tool.server, tool.name, "is a write; this run only reads")
        return reference.page(tool)

    def entries(self, query: str | None = None) -> list[Entry]:
        """Everything, or the best matches first."""
        found = self._matches(query, _MAX_MATCHES) if query and query.strip() else self._offers
        return [to_entry(offer) for offer in found]

    def stubs(self) -> str:
        """A `.pyi` file that declares a script's globals."""
        actions = {name: tool for name, tool in self._actions.items() if self._shows(tool)}
        return write_stubs(self._offers, actions, self.bare.keys())
