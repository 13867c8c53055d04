"""Works on records through a running service's HTTP API."""

import http.client
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from toolcell.cli.desk import Action
from toolcell.cli.failures import Failure, checking
from toolcell.contract import Decision, Result
from toolcell.record import Filter, Listing, Record

T = TypeVar("T")

_CONNECT_SECONDS, _READ_SECONDS = 10, 60
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


class _Problem(msgspec.Struct):
    detail: str


class ServiceDesk:
    """Implements `Desk`. It follows no redirect and uses no proxy, which would see the grant."""

    def __init__(self, url: str, token: str | None, flags: Sequence[str]) -> None:
        self.flags = flags
        with checking():
            self._url = urlsplit(url)
        if self._url.scheme not in _CONNECTIONS or not self._url.hostname or "@" in url:
            raise Failure("the service's URL must look like http://127.0.0.1:8080")
        self._headers = {"Content-Type": "application/json"}
        if token := (token or "").strip():
            if not (token.isascii() and token.isprintable()):
                raise Failure("TOOLCELL_TOKEN is not a grant; make one with `toolcell token`")
            self._headers["Authorization"] = f"Bearer {token}"

    def _exchange(self, path: str, body: bytes | None) -> tuple[int, bytes]:
        url, doubt = self._url, ""
        try:
            connection = _CONNECTIONS[url.scheme](url.netloc, timeout=_CONNECT_SECONDS)
            try:
                connection.connect()
                # A run that goes on is bounded by its own timeout, which may be hours.
                connection.sock.settimeout(None if body else _READ_SECONDS)
                doubt = "; it may have acted, so look with `toolcell show`" if body else ""
                method = "POST" if body else "GET"
                connection.request(method, url.path.rstrip("/") + path, body, self._headers)
                response = connection.getresponse()
                return response.status, response.read()
            finally:
                connection.close()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or error
            raise Failure(f"no answer from the service at {url.geturl()}: {why}{doubt}") from None

    def _ask(self, path: str, kind: type[T], body: object = None) -> T:
        status, answer = self._exchange(path, None if body is None else msgspec.json.encode(body))
        try:
            if status == 200:
                return msgspec.json.decode(answer, type=kind)
            detail = msgspec.json.decode(answer, type=_Problem).detail
        except msgspec.DecodeError:
            where = self._url.geturl()
            raise Failure(f"{where} does not answer as Toolcell does (HTTP {status})") from None
        advice = "; set TOOLCELL_TOKEN to one from `toolcell token`" if status == 401 else ""
        raise Failure(f"{detail}{advice}")

    def find(self, wanted: Filter) -> Listing:
        query = {
            key: str(value).lower() if isinstance(value, bool) else value
            for key, value in msgspec.to_builtins(wanted).items()
            if value is not None
        }
        return self._ask(f"/executions?{urlencode(query)}", Listing)

    def get(self, run: str) -> Record:
        return self._ask(_path(run), Record)

    def resume(self, run: str, decisions: Sequence[Decision]) -> Result:
        return self._ask(f"{_path(run)}/resume", Result, {"decisions": decisions})

    def act(self, run: str, action: Action) -> Result:
        return self._ask(f"{_path(run)}/{action}", Result, {})


def _path(run: str) -> str:
    return f"/executions/{quote(run, safe='')}"
