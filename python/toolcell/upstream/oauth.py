"""Access tokens by the client credentials grant. The SDK fetches, caches and renews them."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

import aiohttp
import httpx2
from mcp.client.oauth import ClientCredentialsAuth, OAuthError

from toolcell.masking import Masker
from toolcell.policy import OAuth
from toolcell.upstream.errors import NotSent


class OAuthTokens:
    """One server's tokens."""

    def __init__(self, url: str, oauth: OAuth, masker: Masker) -> None:
        self._url = url
        self._masker = masker
        self._auth = ClientCredentialsAuth(
            url,
            issuer=oauth.issuer,
            client_id=oauth.client_id,
            client_secret=oauth.client_secret,
            scopes=oauth.scopes,
            resource=oauth.resource,
            allow_insecure_http=oauth.allow_insecure_http,
        )

    async def send(
        self, attempt: Callable[[str], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        """Call `attempt` with an Authorization value; with a new one if the server refuses it."""
        # The SDK's flow takes httpx2 objects, so it gets copies of the request and the refusal.
        async with aclosing(self._auth.async_auth_flow(httpx2.Request("POST", self._url))) as flow:
            try:
                request = await anext(flow)
                while True:
                    authorization = request.headers.get("Authorization", "")
                    self._masker.add_token(authorization.removeprefix("Bearer "))
                    response = await attempt(authorization)
                    if response.status not in (401, 403):
                        return response
                    response.close()
                    request = await flow.asend(
                        httpx2.Response(
                            response.status, headers=list(response.raw_headers), request=request
                        )
                    )
            except OAuthError as error:
                raise NotSent(f"could not be authorised: {error}") from None
            except StopAsyncIteration:
                raise NotSent("refused the access token") from None
