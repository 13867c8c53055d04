"""Planted credentials, looked for in all that a real server says, stores and logs."""

import json
import signal
from pathlib import Path

import pytest
from sqlalchemy import make_url

from tests.databases import sql
from tests.faults.books import RULES
from tests.faults.server import Server
from tests.servers.launch import Shop, free_port
from toolcell.grants import issue
from toolcell.store.tables import metadata

pytestmark = pytest.mark.slow

PLANTED = {
    "HEADER_TOKEN": "planted-header-5d1c9e70",
    "CHILD_TOKEN": "planted-child-83ab42f6",
    "QUERY_TOKEN": "planted-query-c07e6a19",
    "TOOLCELL_SECRET": "planted-signing-secret-9f3b7d2e61c8a405",
}
ECHO = "print(mcp.shop.whoami(), mcp.child.environment()['API_TOKEN'])\n"
SCRIPTS = [
    ECHO + "mcp.shop.whoami()",
    ECHO + "raise ValueError(mcp.shop.whoami())",
    ECHO + "mcp.shop.send_email(str(mcp.shop.whoami()))",
    "mcp.gone.echo(1)",
    "mcp.child.crash()",
]


def stored(url):
    if url.startswith("sqlite"):
        file = Path(url.removeprefix("sqlite:///"))
        return b"".join(path.read_bytes() for path in file.parent.glob(f"{file.name}*"))
    rows = [row for table in metadata.tables for row in sql(url, f"SELECT * FROM {table}")]
    return repr(rows).encode()


async def test_no_credential_leaves_the_server(shop, store_url, tmp_path):
    header = 'headers = { Authorization = "Bearer ${HEADER_TOKEN}" }\n'
    toml = 'record = "full"\n' + shop.toml(extra=header + RULES)
    child = 'env = { API_TOKEN = "${CHILD_TOKEN}" }\n[servers.child.tools.crash]\napproval = false'
    toml += Shop(tmp_path, "stdio").toml("child", extra=child)
    toml += f'[servers.gone]\nurl = "http://127.0.0.1:{free_port()}/?key=${{QUERY_TOKEN}}"\n'
    toml += 'read = ["*"]'
    scopes = "execute", "approve", "audit"
    token = issue(PLANTED["TOOLCELL_SECRET"], subject="ann", scopes=scopes)
    options = {"store": store_url, "env": PLANTED, "log_level": "debug"}

    async with Server(tmp_path / "server", toml, **options) as server:
        server.headers = {"Authorization": f"Bearer {token}"}
        said = []
        for engine in ("wasm", "monty"):
            said += [await server.submit(code, engine=engine) for code in SCRIPTS]
            refund = ECHO + "mcp.shop.refund(str(mcp.shop.whoami()), 1)"
            said.append(await server.submit(refund, engine=engine))
            said.append(await server.approve(said[-1].ok()))
            said.append(await server.act(said[-1].ok(), "replay"))
            said.append(await server.submit(refund, engine=engine))
            said.append(await server.submit(refund, engine=engine, mode="dry_run"))
        said += [await server.get(f"/executions/{run['id']}") for run in await server.runs()]
        paths = "/executions", "/tools", "/readyz", "/metrics", "/openapi.json"
        said += [await server.get(path) for path in paths]
        assert {answer.status for answer in said} == {200}
        said.append(await server.request("GET", "/tools", None, {"Authorization": token}))
        live = stored(store_url)
        server.process.send_signal(signal.SIGTERM)
        assert await server.process.wait() == 0

    assert PLANTED["HEADER_TOKEN"] in json.dumps(shop.writes()[0]["headers"])
    assert "authorization" in said[0].ok()["result"]["headers"]
    places = {
        "responses": repr(said).encode(),
        "store": live + stored(store_url),
        "log": server.log.read_bytes(),
    }
    secrets = [*PLANTED.values(), token.rpartition(".")[2], make_url(store_url).password]
    for place, text in places.items():
        assert said[0].ok()["id"].encode() in text
        assert [one for one in secrets if one and one.encode() in text] == [], place
