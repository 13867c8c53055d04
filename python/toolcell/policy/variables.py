"""`${NAME}` in a server's settings."""

import re
import sys
from collections.abc import Mapping

from toolcell.policy.errors import Key, Mistake

PYTHON = "TOOLCELL_PYTHON"
"""Unless it is set, this variable is the interpreter that runs Toolcell."""

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\})?")


def required_variables(text: str) -> list[str]:
    """The variables that `text` cannot do without."""
    matches = _REFERENCE.finditer(text)
    return [each[1] for each in matches if each[1] and each[1] != PYTHON and each[2] is None]


class Variables:
    """Expands references, and remembers what they stood for. With no `env`, only checks them."""

    def __init__(self, env: Mapping[str, str] | None) -> None:
        self._env = env
        self.used: list[tuple[str, str, Key]] = []

    def expand(self, text: str, key: Key) -> str:
        return _REFERENCE.sub(lambda match: self._value(match, key), text)

    def unknown(self, text: str) -> bool:
        """Whether expanded `text` still has a reference, so that its real form is not known."""
        return self._env is None and "${" in text

    def _value(self, match: re.Match[str], key: Key) -> str:
        name, default = match.groups()
        if match[0] == "${":
            raise Mistake(key, "expected ${NAME} or ${NAME:-default}; write $${ for a plain ${")
        if self._env is None:
            return match[0]
        if name is None:
            return "${"
        value = self._env.get(name) or (sys.executable if name == PYTHON else default)
        if value is None:
            state = "is empty" if name in self._env else "is not set"
            raise Mistake(key, f"the environment variable {name} {state}")
        self.used.append((name, value, key))
        return value
