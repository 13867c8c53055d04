"""Servers that others wrote, and the bundled one."""

import asyncio
import subprocess
import sys
from decimal import Decimal

import pytest

from tests.servers.launch import free_port, wait_for_port
from tests.servers.rogue import table
from tests.upstream.connected import connected
from toolcell.demo.orders import make_orders

ORDERS = [sys.executable, "-m", "toolcell.demo.orders"]


async def test_time_server():
    async with connected(table(command=[sys.executable, "-m", "mcp_server_time"])) as client:
        zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
        converted = await client.value("convert_time", {"time": "12:00", **zones})
        assert converted["target"]["datetime"].endswith("T21:00:00+09:00")
        assert "Mars" in (await client.reply("get_current_time", {"timezone": "Mars"})).error


async def test_git_server(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / "notes.txt").write_text("hello")
    repository = {"repo_path": str(tmp_path)}
    async with connected(table(command=[sys.executable, "-m", "mcp_server_git"])) as client:
        assert "notes.txt" in await client.value("git_status", repository)
        await client.value("git_add", {**repository, "files": ["notes.txt"]}, write=True)
        assert "+hello" in await client.value("git_diff_staged", repository)


async def test_orders_server():
    async with connected(table(command=ORDERS)) as client:
        rows = await client.value("search", {"status": "open", "fields": ["id", "total"]})
        assert len({row["id"] for row in rows}) == 50_000
        assert rows[0] == {"id": "ord_000001", "total": "264.32"}
        refund = {"order_id": "ord_000001", "amount": 200.1}
        await client.value("refund", refund, write=True)
        order = await client.value("get_order", {"order_id": "ord_000001"})
        assert Decimal(order["refunded"]) == Decimal("200.10")
        assert "only 64.22" in (await client.reply("refund", refund, write=True)).error
        assert "status" in (await client.reply("search", {"status": "lost"})).error


@pytest.mark.parametrize(("transport", "path"), [("http", "mcp"), ("sse", "sse")])
async def test_orders_server_pages_over_http(transport, path):
    port = free_port()
    command = [*ORDERS, "--transport", transport, "--port", str(port), "--rows", "5"]
    with subprocess.Popen(command) as process:
        try:
            await asyncio.to_thread(wait_for_port, port, process)
            url = f"http://127.0.0.1:{port}/{path}"
            async with connected(table(url=url, transport=transport)) as client:
                first = await client.value("list_orders", {"limit": 3})
                last = await client.value("list_orders", {"cursor": first["next_cursor"]})
        finally:
            process.kill()
    assert first["orders"] + last["orders"] == make_orders(5)
    assert last["next_cursor"] is None
