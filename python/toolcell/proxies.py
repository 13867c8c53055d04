"""The one rule for which outgoing requests go through a proxy."""

import contextlib
import ipaddress

import httpx2
from httpx2._utils import URLPattern, get_environment_proxies
from yarl import URL


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """The proxy that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` give a URL. Loopback has none.

    Raises ValueError, which does not quote the proxy's password, if the proxy cannot be used.
    """
    target = URL(url)
    if _is_local(target.host or ""):
        return None
    rules = get_environment_proxies()
    # httpx2 drops a scheme's default port, so `host:443` matches only under another scheme.
    forms = [
        httpx2.URL(scheme=scheme, host=target.raw_host, port=target.port)
        for scheme in (target.scheme, "any")
    ]
    excluded = (URLPattern(pattern) for pattern, proxy in rules.items() if proxy is None)
    proxy = rules.get(f"{target.scheme}://")
    if proxy is None or any(pattern.matches(form) for pattern in excluded for form in forms):
        return None
    with contextlib.suppress(httpx2.InvalidURL):
        if (parsed := httpx2.URL(proxy)).scheme in ("http", "https") and parsed.host:
            return proxy
    raise ValueError(f"{target.scheme.upper()}_PROXY must be an http:// or https:// address")


def proxy_refusal(status: int) -> str:
    """What a proxy's error status means, and what to do."""
    if status == 407:
        return (
            "the proxy wants credentials (HTTP 407); put them in HTTP_PROXY or HTTPS_PROXY,"
            " as http://user:password@host:port"
        )
    return f"the proxy answered HTTP {status}; allow the host there, or list it in NO_PROXY"
