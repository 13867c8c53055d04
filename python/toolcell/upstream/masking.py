"""Hide credentials in what a server sends back, however it escaped them."""

import functools
import json
import re
from collections.abc import Iterable

import msgspec

MASK = "[masked]"

_ESCAPED_ALPHANUMERIC = re.compile(rb"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA])")
_STRING_OR_NUMBER = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|-?[0-9][0-9.eE+-]*')
# JSON inside a JSON string inside another has up to seven backslashes before a character.
_BACKSLASHES = r"\\{1,7}"


def _spellings(character: str) -> str:
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = [re.escape(character), "".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in units)]
    if not (character.isascii() and character.isalnum()):
        octets = character.encode("utf-8", "surrogatepass")
        forms.append("(?i:" + "".join(f"%{octet:02x}" for octet in octets) + ")")
        forms.append(_BACKSLASHES + re.escape(json.dumps(character)[-2]))
    if character == " ":
        forms.append(r"\+")
    return f"(?:{'|'.join(forms)})"


class _Secret:
    def __init__(self, value: str) -> None:
        self.value = value
        # Encoders leave letters and digits alone, so a plain search for these rules out most text.
        self.core = max(re.findall("[A-Za-z0-9]+", value), key=len, default="").encode()

    @functools.cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("".join(map(_spellings, self.value)))


class Masker:
    """Masks a policy's secrets, and the access tokens fetched since it was loaded."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {secret for secret in secrets if secret}
        # A key of many lines reaches a log one line at a time.
        values |= {line for value in values for line in value.splitlines() if len(line) >= 16}
        self._fixed = [_Secret(value) for value in sorted(values, key=lambda v: (-len(v), v))]
        self._tokens: list[_Secret] = []

    def add_token(self, token: str) -> None:
        """Mask this too. Only the latest tokens are kept, since older ones have expired."""
        if token and all(known.value != token for known in self._tokens):
            self._tokens = [_Secret(token), *self._tokens[:7]]

    def _suspects(self, data: bytes) -> list[re.Pattern[str]]:
        secrets = self._tokens + self._fixed
        if secrets and not (b"\\" in data and _ESCAPED_ALPHANUMERIC.search(data)):
            secrets = [secret for secret in secrets if secret.core in data]
        return [secret.pattern for secret in secrets]

    def text(self, text: str) -> str:
        """Text with each secret replaced."""
        for pattern in self._suspects(text.encode("utf-8", "replace")):
            text = pattern.sub(MASK, text)
        return text

    def line(self, text: str, limit: int = 500) -> str:
        """A server's text as one short line that is safe in a log or a terminal."""
        masked = " ".join(self.text(text)[:limit].split())
        return "".join(character if character.isprintable() else "?" for character in masked)

    def json(self, document: bytes) -> bytes:
        """Well-formed JSON with each secret replaced, and still well-formed."""
        if not (suspects := self._suspects(document)):
            return document
        text = document.decode()
        if not (found := [pattern for pattern in suspects if pattern.search(text)]):
            return document

        def replace(match: re.Match[str]) -> str:
            token = match[0]
            if not any(pattern.search(token) for pattern in found):
                return token
            value = json.loads(token) if token[0] == '"' else token
            return msgspec.json.encode(self.text(value)).decode()

        return _STRING_OR_NUMBER.sub(replace, text).encode()


@functools.lru_cache(maxsize=64)
def _masker(secrets: tuple[str, ...]) -> Masker:
    return Masker(secrets)


def mask(text: str, secrets: Iterable[str]) -> str:
    """Text with each secret replaced, also where it is JSON-escaped or percent-encoded."""
    return _masker(tuple(secrets)).text(text)
