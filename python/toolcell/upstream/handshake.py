"""Negotiate a protocol version, by running the MCP SDK's handshake over one of our connections."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, cast

import mcp_types as types
from mcp import ClientSession, MCPError
from mcp.client._probe import negotiate_auto
from mcp.shared.dispatcher import CallOptions, Dispatcher

from toolcell.upstream.connection import Connection
from toolcell.upstream.errors import (
    ConnectionLost,
    NotSent,
    RateLimited,
    Unanswered,
    Unreachable,
    UpstreamError,
)
from toolcell.upstream.messages import ANY_RESPONSE, decode, result_of

HANDSHAKE_TIMEOUT = 60

_CLIENT = types.Implementation(name="toolcell", version=version("toolcell"))


class _SdkDispatcher:
    """The sending half of the SDK's dispatcher, which is all that a handshake uses."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.stateless_meta: dict[str, Any] | None = None

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions
    ) -> dict[str, Any]:
        probing = method == "server/discover"
        try:
            async with asyncio.timeout(opts.get("timeout")):
                frame = await self._connection.request(
                    method, params, headers=opts.get("headers", {})
                )
            response = decode(frame, ANY_RESPONSE)
        except RateLimited:
            raise
        except ConnectionLost as error:
            if probing and error.retry_after is None:
                raise Unanswered(f'{error} (an old server may need protocol = "legacy")') from None
            raise
        except (UpstreamError, TimeoutError) as error:
            if probing and not isinstance(error, Unreachable):
                # The SDK falls back to `initialize` on this error.
                raise MCPError(types.METHOD_NOT_FOUND, str(error)) from None
            raise
        if failure := response.error:
            raise MCPError(failure.code, failure.message, failure.data)
        if probing and params:
            self.stateless_meta = params["_meta"]
        return result_of(response)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions
    ) -> None:
        self._connection.version = opts.get("headers", {}).get("mcp-protocol-version")
        await self._connection.notify(method, params)


async def handshake(connection: Connection, *, probe: bool) -> None:
    """Open a connection and make it ready for requests, or close it and raise NotSent."""
    dispatcher = _SdkDispatcher(connection)
    session = ClientSession(dispatcher=cast(Dispatcher[Any], dispatcher), client_info=_CLIENT)
    try:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await connection.open()
                await (negotiate_auto(session) if probe else session.initialize())
        except BaseException:
            await connection.close()
            raise
    except TimeoutError:
        raise NotSent(f"did not finish the handshake within {HANDSHAKE_TIMEOUT}s") from None
    except UpstreamError as error:
        raise NotSent(str(error), retry_after=error.retry_after) from None
    except (MCPError, RuntimeError) as error:
        raise NotSent(f"failed the handshake: {error}") from None
    except ValueError:
        # The validator's message truncates values, and a truncated secret would not be masked.
        raise NotSent("failed the handshake: its answer does not follow the protocol") from None
    connection.version = session.protocol_version
    connection.stateless_meta = dispatcher.stateless_meta if session.discover_result else None
