"""Client credentials, against a token server on loopback."""

import asyncio
import base64
import contextlib
from urllib.parse import unquote_plus

import pytest
from aiohttp import web

from tests.servers import rogue
from tests.upstream.connected import SECRET, connected
from toolcell.upstream import NotSent, Unanswered


def lacking_scope():
    challenge = 'Basic scope="x", Bearer error="insufficient_scope", scope="orders.refund"'
    body = {"id": None, "error": {"code": -32000, "message": "Forbidden"}}
    return web.json_response(body, status=403, headers={"WWW-Authenticate": challenge})


class Issuer:
    """Issues tokens, and lets only valid ones through to the MCP server."""

    def __init__(self):
        self.secret = SECRET
        self.issued = []
        self.valid = set()
        self.forms = []
        self.accepted = []
        self.outage = None

    async def metadata(self, request):
        origin = str(request.url.origin())
        return web.json_response(
            {
                "issuer": origin,
                "token_endpoint": f"{origin}/token",
                "authorization_endpoint": f"{origin}/authorize",
                "response_types_supported": ["code"],
                "grant_types_supported": ["client_credentials"],
                "token_endpoint_auth_methods_supported": ["client_secret_basic"],
            }
        )

    async def token(self, request):
        self.forms.append(dict(await request.post()))
        if self.outage:
            return web.Response(**self.outage)
        pair = base64.b64decode(request.headers["Authorization"].split()[1]).decode()
        if f"cell:{self.secret}" not in (pair, unquote_plus(pair)):
            refusal = {"error": "invalid_client", "error_description": f"not {SECRET}"}
            return web.json_response(refusal, status=401)
        self.issued.append(token := f"at-{len(self.issued)}-0123456789abcdef")
        self.valid.add(token)
        return web.json_response({"access_token": token, "token_type": "Bearer", "expires_in": 900})

    @web.middleware
    async def guard(self, request, handler):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.valid:
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        if request.method == "POST" and (
            name := (await request.json()).get("params", {}).get("name")
        ):
            if name == "refund":
                return lacking_scope()
            self.accepted.append(name)
        return await handler(request)


@contextlib.asynccontextmanager
async def authorised(issuer, kind="json"):
    tokens = web.Application()
    tokens.router.add_get("/.well-known/oauth-authorization-server", issuer.metadata)
    tokens.router.add_post("/token", issuer.token)
    server = rogue.application(kind)
    server.middlewares.append(issuer.guard)
    async with rogue.listening(tokens) as authority, rogue.listening(server) as origin:
        table = rogue.table(url=f"{origin}/mcp", transport="sse" if kind == "sse" else "http")
        table += f"""[servers.rogue.oauth]
            issuer = "{authority}"
            client_id = "cell"
            client_secret = "${{SHOP_TOKEN}}"
            scope = "orders.read orders.write"
        """
        async with connected(table) as client:
            yield client


@pytest.mark.parametrize("kind", ["json", "stream", "sse"])
async def test_one_token_serves_many_calls_and_is_masked(kind):
    async with authorised(issuer := Issuer(), kind) as client:
        assert await asyncio.gather(*(client.value("ok") for _ in range(5))) == ["ok"] * 5
        (token,) = issuer.issued
        echo = f'{{"id":$ID,"result":{{"structuredContent":"Bearer {token}"}}}}'
        assert await client.value("say", {"frames": [[[echo, 1]]]}) == "Bearer [masked]"
    assert issuer.forms[0]["grant_type"] == "client_credentials"
    assert issuer.forms[0]["scope"] == "orders.read orders.write"


async def test_a_revoked_token_is_renewed_and_the_write_runs_once():
    async with authorised(issuer := Issuer()) as client:
        issuer.valid.clear()
        assert await client.value("ok", write=True) == "ok"
        with pytest.raises(Unanswered):
            await client.reply("drop", write=True)
    assert len(issuer.issued) == 2
    assert issuer.accepted == ["ok", "drop"]


async def test_a_refused_secret_means_nothing_was_sent(caplog):
    caplog.set_level("DEBUG")
    async with authorised(issuer := Issuer()) as client:
        issuer.secret = "rotated"
        issuer.valid.clear()
        with pytest.raises(NotSent, match="server 'rogue' could not be authorised") as caught:
            await client.reply("ok", write=True)
    assert SECRET not in str(caught.value) + caplog.text
    assert issuer.issued[0] not in caplog.text
    assert issuer.accepted == []


@pytest.mark.parametrize("kind", ["json", "sse"])
async def test_a_missing_scope_is_named(kind):
    async with authorised(issuer := Issuer(), kind) as client:
        for _ in range(2):
            with pytest.raises(NotSent, match=r"need the scope orders\.refund"):
                await client.reply("refund", write=True)
        assert await client.value("ok") == "ok"
    assert {form["scope"] for form in issuer.forms} == {"orders.read orders.write"}


@pytest.mark.parametrize("kind", ["json", "sse"])
async def test_a_missing_scope_is_named_without_oauth(kind):
    async def answer(request, tool):
        return lacking_scope() if tool else None

    async with rogue.intercepting(answer, kind) as origin:
        table = rogue.table(url=f"{origin}/mcp", transport="sse" if kind == "sse" else "http")
        async with connected(table) as client:
            with pytest.raises(NotSent, match=r"HTTP 403; .* need the scope orders\.refund$"):
                await client.reply("refund", write=True)


async def test_a_busy_token_server_says_how_long_to_wait():
    async with authorised(issuer := Issuer()) as client:
        issuer.outage = {"status": 429, "headers": {"Retry-After": "500"}}
        issuer.valid.clear()
        with pytest.raises(NotSent, match="could not be authorised") as caught:
            await client.reply("ok", write=True)
    assert 400 < caught.value.retry_after <= 500
