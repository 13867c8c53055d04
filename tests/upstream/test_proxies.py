"""One proxy rule for every client. Only the test's own proxy ever sees the made-up host names."""

import base64
import contextlib
import os
import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import jwt
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.servers import rogue
from tests.servers.proxy import proxying
from tests.upstream.connected import connected
from tests.upstream.test_oauth import Issuer, authorised
from toolcell.bridge.model import ModelServer
from toolcell.bridge.options import BridgeOptions
from toolcell.bridge.steps import ChatError
from toolcell.contract import Refused
from toolcell.grants import Verifier
from toolcell.proxies import proxy_for
from toolcell.upstream import NotSent

HOST = "orders.invalid"
WANTS_CREDENTIALS = r"proxy wants credentials \(HTTP 407\); put them in"


@pytest.fixture(autouse=True)
async def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    async with proxying() as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"cell:hunter2@{proxy.address}")
        yield proxy


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's TLS settings for HOST, with a certificate that the MCP client trusts."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={HOST}")
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(HOST)]), False)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (path := tmp_path / "server.pem").write_bytes(certificate + secret)
    # aiohttp reads SSL_CERT_FILE once, when it is imported.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(cadata=certificate.decode())
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@contextlib.asynccontextmanager
async def behind_proxy(tls):
    async with rogue.listening(rogue.application("json"), tls=tls) as origin:
        url = f"{origin}/mcp".replace("127.0.0.1", HOST)
        async with connected(rogue.table(url=url)) as client:
            assert await client.value("ok", write=True) == "ok"
            yield client


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("a.invalid", "https://x.A.invalid/mcp", "https://xa.invalid"),
        ("b.invalid, .a.invalid", "http://x.a.invalid", "http://x.c.invalid"),
        ("a.invalid:8443", "https://a.invalid:8443", "https://a.invalid"),
        ("a.invalid:443", "https://a.invalid", "https://a.invalid:8443"),
        ("192.0.2.7:8080", "http://192.0.2.7:8080", "http://192.0.2.7"),
        ("192.0.2.0/25", "http://192.0.2.7:8080", "http://192.0.2.200"),
        ("2001:db8::/48", "http://[2001:db8::7]", "http://[2001:db8:1::7]"),
        *(
            ("", f"http://{host}:8000", "http://localhost.invalid")
            for host in ("LOCALHOST", "a.localhost.", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]")
        ),
    ],
)
def test_which_addresses_are_reached_directly(proxy, monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(direct) is None
    assert proxy_for(proxied) == f"http://cell:hunter2@{proxy.address}"


def test_each_scheme_has_its_own_proxy(monkeypatch):
    monkeypatch.delenv("HTTP_PROXY")
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    assert proxy_for(f"http://{HOST}") is None
    assert proxy_for(f"https://{HOST}")
    monkeypatch.setenv("NO_PROXY", "*")
    assert proxy_for(f"https://{HOST}") is None


@pytest.mark.parametrize("address", ["socks5://a:hunter2@127.0.0.1:1", "a:hunter2@127.0.0.1:x"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch, address):
    monkeypatch.setenv("HTTPS_PROXY", address)
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY must be an http:// or https:// address$"):
        proxy_for(f"https://{HOST}")


@pytest.mark.parametrize("secure", [False, True])
async def test_a_server_is_reached_through_the_proxy_and_a_407_is_explained(proxy, tls, secure):
    async with behind_proxy(tls if secure else None) as client:
        proxy.refuse(407)
        with pytest.raises(NotSent, match=WANTS_CREDENTIALS):
            await client.reply("ok", write=True)
    assert proxy.seen[0].startswith(f"CONNECT {HOST}:" if secure else f"POST http://{HOST}:")
    assert all(base64.b64encode(b"cell:hunter2").decode() in head for head in proxy.seen)


@pytest.mark.parametrize(
    "refusal", [403, 502, 503, b"", b"not HTTP\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"]
)
async def test_a_write_whose_tunnel_does_not_open_was_not_sent(proxy, tls, refusal):
    async with behind_proxy(tls) as client:
        if isinstance(refusal, int):
            proxy.refuse(refusal, "Retry-After: 7\r\n")
        else:
            proxy.refusal = refusal
        with pytest.raises(NotSent, match=r"cannot be reached.* proxy") as caught:
            await client.reply("ok", write=True)
    assert caught.value.retry_after == (7 if refusal == 503 else None)
    assert "hunter2" not in str(caught.value)


async def test_oauth_on_loopback_uses_no_proxy(proxy):
    async with authorised(Issuer()) as client:
        assert await client.value("ok") == "ok"
    assert proxy.seen == []


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_token_requests_use_the_proxy(proxy, scheme):
    proxy.refuse(407)
    oauth = f"""oauth.issuer = "{scheme}://{HOST}"
        oauth.client_id = "cell"
        oauth.client_secret = "${{SHOP_TOKEN}}"
        oauth.allow_insecure_http = true
    """
    async with rogue.serving("json") as table, connected(table + oauth) as client:
        with pytest.raises(NotSent, match=WANTS_CREDENTIALS):
            await client.reply("ok")
    assert HOST in proxy.seen[0]


async def test_the_model_server_follows_the_rule(proxy):
    async def listed(request):
        return web.json_response({"data": [{"id": "m"}]})

    async def models(url):
        server = ModelServer(BridgeOptions(model_url=url))
        try:
            return await server.models()
        finally:
            await server.close()

    app = web.Application()
    app.router.add_get("/v1/models", listed)
    async with rogue.listening(app) as origin:
        assert (await models(origin), proxy.seen) == ([{"id": "m"}], [])
        assert await models(origin.replace("127.0.0.1", HOST)) == [{"id": "m"}]
    proxy.refuse(407)
    for scheme in ("http", "https"):
        with pytest.raises(ChatError, match=WANTS_CREDENTIALS):
            await models(f"{scheme}://{HOST}")


async def test_an_issuers_keys_follow_the_rule(proxy):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "k"}
    token = jwt.encode({}, key, "ES256", {"kid": "k"})

    async def keys(request):
        return web.json_response({"keys": [public]})

    async def status(url):
        with pytest.raises(Refused) as caught:
            await Verifier(jwks_url=url, issuer="issuer").verify(token)
        return caught.value.status

    proxy.refuse(403)
    app = web.Application()
    app.router.add_get("/keys", keys)
    async with rogue.listening(app) as origin:
        assert (await status(f"{origin}/keys"), proxy.seen) == (401, [])
    assert await status(f"https://{HOST}/keys") == 503
    assert proxy.seen[0].startswith(f"CONNECT {HOST}:443")
