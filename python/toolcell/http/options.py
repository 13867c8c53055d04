"""Where the service listens, and who may call it."""

import ipaddress
import re
from collections.abc import Sequence

from msgspec import Struct

from toolcell.bridge import BridgeOptions
from toolcell.grants import AUDIENCE, MAX_LIFETIME, Verifier
from toolcell.web import READ_TIMEOUT

AUTHORITY = re.compile(r"(?P<name>[a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\])(?::[0-9]{1,5})?")


def is_loopback(name: str) -> bool:
    """Whether a host's name or address can only mean this machine."""
    try:
        return name == "localhost" or ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return False


class ServeOptions(Struct, frozen=True, kw_only=True):
    """Times are seconds. Raises ValueError for settings that are unsafe or cannot work.

    `model_url` and `model_key` are a shorthand for a `bridge` with default settings.
    """

    host: str = "127.0.0.1"
    port: int = 8080
    secret: str | None = None
    jwks_url: str | None = None
    issuer: str | None = None
    audience: str = AUDIENCE
    max_grant_lifetime: float = MAX_LIFETIME
    anonymous: bool = False
    allowed_hosts: Sequence[str] = ()
    model_url: str | None = None
    model_key: str | None = None
    bridge: BridgeOptions | None = None
    drain: float = 30
    read_timeout: float = READ_TIMEOUT
    # Longer than the 60 s for which load balancers commonly reuse an idle connection.
    keepalive: float = 75
    reuse_port: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError("the port must be between 0 and 65535")
        for name in ("max_grant_lifetime", "read_timeout", "keepalive"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0")
        if not self.drain >= 0:
            raise ValueError("drain must be 0 or more")
        for host in self.allowed_hosts:
            if isinstance(self.allowed_hosts, str) or not AUTHORITY.fullmatch(host.lower()):
                raise ValueError(
                    f"{host!r} is not an allowed host: list names such as tools.example.com, "
                    "with a port or without, and no scheme or wildcard"
                )
        self.bridge_options()
        self._check_exposure(has_grants=self.verifier() is not None)

    def _check_exposure(self, *, has_grants: bool) -> None:
        local = is_loopback(self.host)
        if has_grants:
            if self.anonymous:
                raise ValueError("--anonymous cannot be used with a secret or a JWKS address")
        elif self.issuer is not None:
            raise ValueError("an issuer needs a JWKS address or a secret")
        elif self.anonymous:
            if not local and not self.allowed_hosts:
                raise ValueError("--anonymous needs --allowed-host, the name that callers use")
        elif not local or self.allowed_hosts:
            raise ValueError(
                "to serve beyond loopback, set TOOLCELL_SECRET or a JWKS address, "
                "or pass --anonymous with --allowed-host"
            )

    def verifier(self) -> Verifier | None:
        """The token verifier, if grants are on."""
        if self.secret is None and self.jwks_url is None:
            return None
        return Verifier(
            secret=self.secret,
            jwks_url=self.jwks_url,
            issuer=self.issuer,
            audience=self.audience,
            max_lifetime=self.max_grant_lifetime,
        )

    def bridge_options(self) -> BridgeOptions | None:
        """The model bridge's settings, if it is on."""
        if self.bridge is None and self.model_url is not None:
            return BridgeOptions(model_url=self.model_url, model_key=self.model_key)
        return self.bridge

    def __repr__(self) -> str:
        return f"ServeOptions(host={self.host!r}, port={self.port}, ...)"
