"""One thing that a script can call. Whatever needs its schemas is worked out on first use."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from toolcell.catalog.effort import table
from toolcell.catalog.errors import BadArguments
from toolcell.catalog.names import MAX_NAME
from toolcell.catalog.pages import Controls
from toolcell.catalog.parameters import Misfit, Parameters
from toolcell.catalog.text import plain, quoted
from toolcell.catalog.types import ANY, Type, TypeReader, show
from toolcell.contract import Access, Skill, ToolSpec

if TYPE_CHECKING:
    from toolcell.policy import Rule


class Entry(Struct, frozen=True, kw_only=True):
    """A tool or a skill, for JSON. A skill has no server, and no access of its own."""

    kind: Literal["tool", "skill"]
    server: str | None
    name: str
    call_name: str
    signature: str
    description: str
    access: Access | None
    approval: bool


class Tool:
    """An allowed tool. `path` is its `server.tool` in Python, if it has such a spelling."""

    def __init__(self, server: str, spec: ToolSpec, rule: "Rule", path: str | None) -> None:
        self.server = server
        self.name = spec.name
        self.spec = spec
        self.rule = rule
        self.path = path

    def __repr__(self) -> str:
        return f"<Tool {self.call_name}>"

    @property
    def description(self) -> str:
        return self.spec.description

    @cached_property
    def call_name(self) -> str:
        """How a script calls it: `mcp.orders.search`, or else through `call_tool`."""
        if self.path:
            return f"mcp.{self.path}"
        return f"call_tool({quoted(f'{self.server}.{self.name}', 3 * MAX_NAME)})"

    @cached_property
    def parameters(self) -> Parameters:
        constrained = {constraint.argument for constraint in self.rule.constraints}
        return Parameters(self.spec.input_schema, self.rule.bind_arguments, constrained)

    @cached_property
    def controls(self) -> Controls:
        """The parameters that select a page."""
        return Controls(self.parameters)

    @cached_property
    def returns(self) -> Type:
        """The type of what a script gets back, as far as the output schema tells."""
        schema = self.spec.output_schema or {}
        properties = table(schema, "properties")
        wrapped = len(properties) == 1 and "result" in properties
        found = TypeReader(schema).read(properties["result"] if wrapped else schema)
        if wrapped and found.text == "str" and self.rule.results != "text":
            return ANY  # text that holds JSON arrives parsed
        return found

    @property
    def mark(self) -> str:
        """What calling it entails, beyond reading."""
        marks = ["write"] * (self.rule.access == "write") + ["approval"] * bool(self.rule.approval)
        return f" [{', '.join(marks)}]" if marks else ""

    @cached_property
    def signature(self) -> str:
        return self.spell(600)

    def spell(self, width: int) -> str:
        """The signature, with about `width` characters for the parameters."""
        inside = self.parameters.show(width)
        call = f"{self.call_name}({inside})"
        if not self.path and inside:
            call = f"{self.call_name[:-1]}, {inside})"
        elif not self.path:
            call = self.call_name
        return call if self.returns == ANY else f"{call} -> {show(self.returns, width // 2)}"

    def arguments(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A Python call's arguments by wire name, checked. Raises BadArguments."""
        try:
            return self.parameters.bind(args, kwargs)
        except Misfit as misfit:
            raise BadArguments(f"{self.call_name} {misfit}", self.signature) from None

    def entry(self) -> Entry:
        return Entry(
            kind="tool",
            server=self.server,
            name=plain(self.name, MAX_NAME),
            call_name=self.call_name,
            signature=self.signature,
            description=plain(self.description, 2000),
            access=self.rule.access,
            approval=bool(self.rule.approval),
        )


class Routine:
    """A skill, seen the way the reference sees a tool."""

    server = "skills"
    mark = ""
    returns = ANY

    def __init__(self, skill: Skill) -> None:
        self.name = skill.name
        self.description = skill.description
        self.call_name = f"skills.{skill.name}"
        self._skill = skill

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self._skill.input_schema)

    @cached_property
    def signature(self) -> str:
        return self.spell(600)

    def spell(self, width: int) -> str:
        """The signature, with about `width` characters for the parameters."""
        returns = f" -> {plain(self._skill.returns, width // 2)}" if self._skill.returns else ""
        return f"{self.call_name}({self.parameters.show(width)}){returns}"

    def entry(self) -> Entry:
        return Entry(
            kind="skill",
            server=None,
            name=self.name,
            call_name=self.call_name,
            signature=self.signature,
            description=plain(self.description, 2000),
            access=None,
            approval=False,
        )


Offer = Tool | Routine
