"""The errors of loading and applying a policy, and how their messages name a key."""

import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

Key = tuple[str | int, ...]

_BARE = re.compile(r"[A-Za-z0-9_-]{1,80}")


class PolicyError(Exception):
    """A file is unreadable or wrong. The message is one line: file, key, problem."""


class Denied(Exception):
    """The policy refuses a call. The message names the rule and holds none of the call's values."""


class BadConfig(Exception):
    """A problem at one key of a file. `in_file` adds the file's name."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(f"{dotted(key)}: {problem}" if key else problem)


@contextmanager
def in_file(file: object) -> Iterator[None]:
    """Turn a BadConfig into a PolicyError that names `file`."""
    try:
        yield
    except BadConfig as error:
        raise PolicyError(f"{file}: {error}") from None
    except RecursionError:
        raise PolicyError(f"{file}: is nested too deeply") from None


def quoted(name: str) -> str:
    """A name, shortened and escaped so that it is safe on one line of a terminal."""
    short = name if len(name) <= 80 else name[:77] + "..."
    return json.dumps(short, ensure_ascii=not short.isprintable())


def dotted(key: Key) -> str:
    """A key as TOML spells it. Positions in a list count from 1."""
    parts = (
        f"[{part + 1}]"
        if isinstance(part, int)
        else "." + (part if _BARE.fullmatch(part) else quoted(part))
        for part in key
    )
    return "".join(parts).removeprefix(".")


def suggest(name: str, valid: Iterable[str]) -> str:
    """A "did you mean" ending for a message, or nothing if there is no valid name."""
    by_lower = {each.lower(): each for each in valid}
    typed = unicodedata.normalize("NFKC", name[:80]).lower()
    nearest = difflib.get_close_matches(typed, by_lower, n=1, cutoff=0)
    return f"; did you mean {quoted(by_lower[nearest[0]])}?" if nearest else ""
