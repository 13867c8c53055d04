"""MCP on standard input and output."""

import anyio
from mcp import types
from mcp.server.runner import serve_dual_era_loop
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from toolcell.contract import OWNER, Grant
from toolcell.mcp_server.client import LIST_CHANGED, McpClient
from toolcell.mcp_server.tool import ExecutePython
from toolcell.service import Toolcell
from toolcell.web import checked_label


async def serve_stdio(
    cell: Toolcell, policy: str | None = None, session: str | None = None, grant: Grant = OWNER
) -> None:
    """Serve one client until it closes standard input. `cell` must be started.

    Raises Refused if the policy or the session cannot be used.
    """
    tool = ExecutePython(cell)
    initialized = anyio.Event()
    session = session if session is None else checked_label(session, "session")
    caller = McpClient.of(cell, grant, policy, session)
    caller.on_initialized = initialized.set
    async with (
        tool.changes.watch(caller) as changes,
        stdio_server() as (incoming, outgoing),
        anyio.create_task_group() as tasks,
    ):

        async def notify_changes() -> None:
            # A 2026 client never sets this: it asks for notifications with `subscriptions/listen`.
            await initialized.wait()
            async for _ in changes:
                await outgoing.send(SessionMessage(types.JSONRPCNotification(**LIST_CHANGED)))

        tasks.start_soon(notify_changes)
        await serve_dual_era_loop(
            tool.server, incoming, outgoing, lifespan_state=caller, init_options=tool.handshake
        )
        tasks.cancel_scope.cancel()
