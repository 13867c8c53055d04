"""Agree on a protocol version. The SDK leads, and a link carries its messages."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, cast

import mcp_types as types
from mcp import ClientSession, MCPError
from mcp.client._probe import negotiate_auto
from mcp.shared.dispatcher import CallOptions, Dispatcher

from toolcell.upstream.errors import Broken, NotSent, Unanswered, Unreachable, UpstreamError
from toolcell.upstream.link import Link
from toolcell.upstream.messages import ANY_RESPONSE, decode, result_of

HANDSHAKE_TIMEOUT = 60

_CLIENT = types.Implementation(name="toolcell", version=version("toolcell"))


class _Carrier:
    """The sending half of the SDK's dispatcher, which is all that a handshake uses."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.envelope: dict[str, Any] | None = None

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions
    ) -> dict[str, Any]:
        probing = method == "server/discover"
        try:
            async with asyncio.timeout(opts.get("timeout")):
                frame = await self._link.request(method, params, headers=opts.get("headers", {}))
            response = decode(frame, ANY_RESPONSE)
        except Broken as error:
            if probing:
                raise Unanswered(f'{error} (an old server may need protocol = "legacy")') from None
            raise
        except (UpstreamError, TimeoutError) as error:
            if probing and not isinstance(error, Unreachable):
                # The SDK takes this as the sign of an older server.
                raise MCPError(types.METHOD_NOT_FOUND, str(error)) from None
            raise
        if failure := response.error:
            raise MCPError(failure.code, failure.message, failure.data)
        if probing and params:
            self.envelope = params["_meta"]
        return result_of(response)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions
    ) -> None:
        self._link.version = opts.get("headers", {}).get("mcp-protocol-version")
        await self._link.notify(method, params)


async def establish(link: Link, *, probe: bool) -> None:
    """Open a link and make it ready for requests, or close it and raise NotSent."""
    carrier = _Carrier(link)
    session = ClientSession(dispatcher=cast(Dispatcher[Any], carrier), client_info=_CLIENT)
    try:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await link.open()
                await (negotiate_auto(session) if probe else session.initialize())
        except BaseException:
            await link.close()
            raise
    except TimeoutError:
        raise NotSent(f"did not finish the handshake within {HANDSHAKE_TIMEOUT}s") from None
    except UpstreamError as error:
        raise NotSent(str(error)) from None
    except (MCPError, RuntimeError) as error:
        raise NotSent(f"failed the handshake: {error}") from None
    except ValueError:
        # The validator's own message shortens values, which would cut a secret out of the mask.
        raise NotSent("failed the handshake: its answer does not follow the protocol") from None
    link.version = session.protocol_version
    link.envelope = carrier.envelope if session.discover_result else None
