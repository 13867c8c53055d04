"""Which names and values are credentials.

Masking a harmless value corrupts every result that holds it, so a port, a path or an id is left
alone even beside a credential.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(password|passwd|passphrase|passcode|secret|credential|cookie|authorization"
    r"|(api|access|private|secret|signing|license)key|connectionstring)s?$"
)
_SECRET_WORDS = frozenset({"auth", "bearer", "jwt", "pwd", "otp", "cvv", "cvc"})
# As a tool's argument these are mostly data; as a server's setting they are mostly credentials.
_SECRET_SETTINGS = frozenset({"key", "keys", "pass", "pat", "sig", "signature"})
_CURSORS = frozenset({"page", "next", "continuation", "pagination", "cursor", "sync", "start"})
_HARMLESS = re.compile(
    r"ids?|url|uri|endpoint|host|hostname|port|path|file|dir|folder|home|root|region|user|username"
    r"|name|email|account|project|org|team|tenant|workspace|bucket|database|db|model|version|sha"
    r"|commit|image|type|mode|method|header|scopes?|issuer|ttl|timeout|length|count|enabled|python"
)
_SETTINGS = frozenset({"disabled", "required", "optional", "password"})

_PATH = re.compile(r"/|~/|\.\.?/|[A-Za-z]:[\\/]")
_ISSUED = re.compile(
    r"(?<![\w-])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|ntn_|hf_"
    r"|AIza|eyJ)[\w.-]{16,}"
)
_SCHEME = re.compile(r"(?i)(bearer|basic|token|apikey|api-key|bot) +(\S+)")
_USERINFO = re.compile(r"://([^/\s:@]*)(?::([^/\s]*))?@")
_URL_PATH = re.compile(r"https?://[^/\s]+(/[^\s?#]*)")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=([\w-]{1,64})(?:=|["']?: +|["']:)["']?"""
    r"""((?:(?i:bearer|basic|token) )?[^\s&;"']{1,4096}))"""
)


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def is_secret_argument(name: str) -> bool:
    """Whether an argument's name marks it as secret: `api_key` does, `page_token` does not."""
    return _is_secret_argument(name[-80:])


@lru_cache(maxsize=4096)
def _is_secret_argument(name: str) -> bool:
    words = _words(name)
    if not words or _HARMLESS.fullmatch(words[-1]):
        return False
    if words[-1].endswith("token"):
        return _CURSORS.isdisjoint([*words, words[-1].removesuffix("token")])
    return words[-1] in _SECRET_WORDS or any(
        _SECRET_ENDING.search("".join(words[:end])) for end in range(1, len(words) + 1)
    )


def is_secret_setting(name: str) -> bool:
    """Whether a variable, header or option of this name holds a credential."""
    words = _words(name)
    if not words or _HARMLESS.fullmatch(words[-1]):
        return False
    return is_secret_argument(name) or words[-1] in _SECRET_SETTINGS or "token" in words


def _looks_random(value: str) -> bool:
    """Whether there is a long run of mixed letters and digits, which words and dates lack."""
    return bool(re.fullmatch(r"[\w+/=.~-]+", value)) and any(
        len(re.findall(r"[0-9]+", run)) >= 2 and not run.isdigit()
        for run in re.findall(r"[A-Za-z0-9+]{16,}", value)
    )


def _is_place(value: str) -> bool:
    # Base64 may start with a slash too.
    base64_like = re.fullmatch(r"[A-Za-z0-9+/=]{20,}", value) and _looks_random(value)
    return "://" in value or bool(_PATH.match(value) and not base64_like)


def _whole(name: str, value: str) -> Iterator[str]:
    if scheme := _SCHEME.fullmatch(value):
        yield scheme[2]
    elif _is_place(value) or value.lower() in ("true", "false", "none", "null", "0", "1"):
        return
    elif is_secret_setting(name):
        yield value
    elif (words := _words(name)) and not _HARMLESS.fullmatch(words[-1]) and _looks_random(value):
        yield value


def find_credentials(name: str, value: str) -> list[str]:
    """The parts of a setting's value that are credentials, as they are spelled in it."""
    found = [*_whole(name, value.strip()), *_ISSUED.findall(value)]
    for user, password in _USERINFO.findall(value):
        found.append(password or (user if _looks_random(user) else ""))
    for path in _URL_PATH.findall(value):
        found += [part for part in path.split("/") if _looks_random(part)]
    for inner_name, inner in _ASSIGNMENT.findall(value):
        if is_secret_setting(inner_name):
            found += _whole(inner_name, inner)
    return [each for each in dict.fromkeys(found) if each and "${" not in each]


def named_arguments(command: Sequence[str]) -> list[tuple[str, str]]:
    """Each word of a command, with the option before it as its name."""
    return [
        (before if re.fullmatch(r"--?[\w-]+", before) and not word.startswith("-") else "", word)
        for before, word in zip(["", *command], command, strict=False)
    ]


def spellings(credential: str) -> set[str]:
    """The forms in which a server might echo a credential."""
    forms = {credential, unquote(credential)}
    with suppress(ValueError):
        _, colon, password = base64.b64decode(credential, validate=True).decode().partition(":")
        if colon and password.isprintable():
            forms.add(password)
    if cookies := re.findall(r"(?:^|; *)[\w.-]+=([^;=][^;]{15,})", credential):
        forms.update(cookies)
    return forms


def worth_masking(credential: str) -> bool:
    """Whether a credential is unlikely to turn up in a result by chance."""
    if credential.lower() in _SETTINGS:
        return False
    mixed = not (credential.isalpha() or credential.isdigit())
    return len(credential) >= (6 if mixed else 8)
