"""A script made ready for an engine."""

from msgspec import Struct

from toolcell.contract import Notice, Via


class Reference(Struct, frozen=True):
    """A place where the source calls, or passes on, what may be a tool."""

    via: Via
    name: str
    line: int


class Import(Struct, frozen=True):
    """A module that the source imports by name."""

    module: str
    line: int
    names: tuple[str, ...] = ()
    """What `from module import ...` takes, any of which may be a submodule."""


class UnboundName(Struct, frozen=True):
    """A name that the source reads and never binds, which may be a server or need an import."""

    name: str
    uses: frozenset[str]
    """The members that are read from it. `()` is a call of the name, and "" any other use."""
    standard: str | None = None
    """The module, or `module.member`, of the standard library that these uses fit."""


class KeyRead(Struct, frozen=True):
    """`result.items` with no call. It gives the dict's method, where a key may have been meant."""

    name: str
    line: int
    fixed: str
    """The line with a subscript in its place."""


class Script(Struct, frozen=True, kw_only=True):
    """`source` and `code` both keep the line numbers of the text that the caller sent."""

    source: str
    """The caller's text without its fence or its common indent. Tracebacks quote this."""
    code: str
    """What runs: `source` with hooks, which each engine provides.

    `await x` becomes `await _tc_await(x)`, which makes a finished value awaitable. A call that
    feeds `await`, `gather` or a task goes from `f(...)` to `_tc_later(f)(...)`, which starts a
    tool without blocking, and is `f` itself for anything else. Where a `while` loop takes batches
    from a stored `paginate`, `islice` becomes `_tc_take` in the loop and `_tc_peek` outside it,
    and `len` becomes `_tc_len`. Where `x` may be a result, `x.key` becomes
    `_tc_fields(x, 'key').key`.
    """
    last_expression: tuple[int, int] | None = None
    """Where in `code` the last statement is, in characters, if it is an expression.

    The last statement of a `__main__` guard that ends the script counts.
    """
    returns: bool = False
    """Whether there is a `return` outside any function."""
    words: frozenset[str] = frozenset()
    """Every word of the source that could be a name."""
    imports: tuple[Import, ...] = ()
    references: tuple[Reference, ...] = ()
    warnings: tuple[Notice, ...] = ()
    unbound: tuple[UnboundName, ...] = ()
    implied: dict[str, str] = {}
    """Names that the engine binds as if they were imported, each to a module or its member."""
    key_reads: tuple[KeyRead, ...] = ()
