"""Put all routes together in one aiohttp application."""

from aiohttp import web

from toolcell import bridge, console, mcp_server
from toolcell.http import observability, openapi, probes, runs, tools
from toolcell.http.guard import Guard
from toolcell.http.options import ServeOptions
from toolcell.service import Toolcell
from toolcell.web import BODY_TIMEOUT, MAX_BODY


def create_app(cell: Toolcell, options: ServeOptions) -> web.Application:
    """The service's routes over a started `cell`, which the caller closes."""
    guard = Guard(cell, options)
    app = web.Application(
        middlewares=[guard.middleware()],
        client_max_size=MAX_BODY,
        handler_args={"handler_cancellation": True, "auto_decompress": False},
    )
    app[BODY_TIMEOUT] = options.read_timeout
    runs.mount(app, cell)
    tools.mount(app, cell)
    probes.mount(app, cell, guard)
    observability.mount(app, cell)
    mcp_server.mount(app, cell)
    if (bridge_options := options.bridge_options()) is not None:
        bridge.mount(app, cell, bridge_options)
    console.mount(app)
    openapi.mount(app, options)
    return app
