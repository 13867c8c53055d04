"""A reloaded policy shares the connections whose settings did not change."""

import asyncio
import os

import pytest

from tests.servers.launch import Shop
from tests.upstream.connected import Client
from tests.waiting import until
from toolcell.policy import parse_policy
from toolcell.upstream import NotSent, Upstreams

ENV = {"OLD": "old-secret-4711", "NEW": "new-secret-0815"}


def policy(*tables):
    return parse_policy("version = 1\n" + "".join(tables), env=ENV)


async def pid(upstreams, server):
    return (await Client(upstreams, server).value("whoami"))["pid"]


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_an_unchanged_server_is_shared_until_its_last_owner_closes(tmp_path):
    shop = Shop(tmp_path, "stdio")
    first = policy(shop.toml("same"), shop.toml("changed", extra='env = { TOKEN = "${OLD}" }'))
    second = policy(
        shop.toml("changed", extra='env = { TOKEN = "${NEW}" }'), shop.toml("same", write=["crash"])
    )
    told_old, told_new = asyncio.Event(), asyncio.Event()
    async with Upstreams(first, relist=600, on_change=told_old.set) as old:
        before = Client(old, "same")
        shared, replaced = await pid(old, "same"), await pid(old, "changed")
        assert await before.value("tick") == 1
        await before.value("swap_tools", {"add": ["leak"], "description": ENV["NEW"]})
        await until(lambda: "leak" in before.tools())

        new = old.for_policy(second, on_change=told_new.set)
        after = Client(new, "same")
        assert list(new.listings) == ["same"]
        assert after.tools()["leak"].description == "[masked]"
        async with new:
            assert await pid(new, "same") == shared
            assert await pid(new, "changed") != replaced == await pid(old, "changed")
            assert list(new.listings) == ["changed", "same"]
            assert [await after.value("tick"), await before.value("tick")] == [2, 3]
            both = {"text": " ".join(ENV.values())}
            for client in (before, after):
                assert await client.value("text", both) == "[masked] [masked]"

            told_old.clear()
            told_new.clear()
            await after.value("swap_tools", {"add": ["added"]})
            await until(lambda: told_old.is_set() and told_new.is_set())
            assert "added" in before.tools().keys() & after.tools().keys()

            await old.close()
            assert not is_running(replaced)
            with pytest.raises(NotSent, match="not connected"):
                await before.value("tick")
            told_old.clear()
            await after.value("swap_tools", {"remove": ["added"]})
            await until(lambda: "added" not in after.tools())
            assert not told_old.is_set()
            assert await after.value("tick") == 4
        assert not is_running(shared)


async def test_closing_a_successor_that_never_started_leaves_the_server_running(tmp_path):
    same = policy(Shop(tmp_path, "stdio").toml())
    async with Upstreams(same) as old:
        shared = await pid(old, "shop")
        await old.for_policy(same).close()
        assert await pid(old, "shop") == shared
    assert not is_running(shared)
