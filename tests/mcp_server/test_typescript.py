import asyncio
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.http.serving import SECRET, serving, token
from tests.http.stack import SESSION_SEEN
from tests.mcp_server.clients import EMAIL

CLIENT = Path(__file__).parents[1] / "node" / "client.mjs"


@pytest.mark.node
@pytest.mark.parametrize("path", ["mcp", "sse"])
async def test_the_typescript_client(stack, path):
    name = f"added_node_{path}"
    scripts = [SESSION_SEEN, "1 / 0", f"print({EMAIL})", f"mcp.shop.swap_tools(add=[{name!r}])"]
    async with serving(stack.cell, secret=SECRET) as url:
        output = await asyncio.to_thread(
            subprocess.check_output,
            ["node", CLIENT, f"{url}/{path}?session=flow", *scripts],
            env=os.environ | {"TOOLCELL_TOKEN": token()},
            timeout=60,
        )
    seen = json.loads(output)
    session, error, email, _ = [answer["content"][0]["text"] for answer in seen["answers"]]
    assert [answer["isError"] for answer in seen["answers"]] == [False, True, False, False]
    assert (session.strip(), "ZeroDivisionError" in error, email[:4]) == ("flow", True, "sent")
    assert (len(seen["asked"]), stack.written(), seen["errors"]) == (1, ["send_email"], [])
    (tool,) = seen["tools"]
    assert (tool["name"], name in tool["description"]) == ("execute_python", True)
