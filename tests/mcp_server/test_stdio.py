import asyncio
import os
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.http.stack import SESSION_SEEN, shop_policy
from tests.mcp_server.clients import EMAIL, YES, Notices, User, run

SERVE = """
import asyncio, pathlib, sys
from toolcell.mcp_server import serve_stdio
from toolcell.service import Settings, Toolcell

async def main(folder):
    settings = Settings(store=f"sqlite:///{folder}/runs.db")
    async with Toolcell(f"{folder}/shop.toml", settings) as cell:
        await serve_stdio(cell, session="desk")
        pathlib.Path(folder, "returned").touch()

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_whole_conversation_on_stdio(stack, tmp_path, mode):
    (tmp_path / "shop.toml").write_text(shop_policy(stack.shop))
    server = StdioServerParameters(
        command=sys.executable, args=["-c", SERVE, str(tmp_path)], env=dict(os.environ)
    )
    notices, name = Notices(), f"added_stdio_{mode}"

    options = {"mode": mode, "elicitation_callback": User(YES), "message_handler": notices}
    async with Client(server, **options) as client, asyncio.timeout(60):
        assert (await run(client, SESSION_SEEN))[0].strip() == "desk"
        assert (await run(client, f"print({EMAIL})"))[0].startswith("sent")
        await notices.add_a_tool(client, name)
    assert stack.written() == ["send_email"]
    assert (tmp_path / "returned").exists()
