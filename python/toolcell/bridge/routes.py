"""The bridge's HTTP routes."""

from typing import Any

from aiohttp import web

from toolcell.bridge.options import BridgeOptions


def mount(app: web.Application, cell: Any, options: BridgeOptions) -> None:
    """Add the bridge's routes to `app`."""
    raise NotImplementedError("the bridge has no routes yet")
