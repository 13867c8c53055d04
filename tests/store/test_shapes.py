import asyncio

from tests.databases import sql
from toolcell.store import store as store_module


async def test_replicas_take_turns_to_update_a_shape(stores):
    def count(present):
        return {"s.t": b"%d" % (int(present[0]) + 1 if present else 1)}

    await asyncio.gather(*(each.update_shapes("acme", count) for each in stores * 5))
    assert await stores[0].shapes("acme") == [b"15"]
    assert await stores[0].shapes("other") == []


async def test_a_scope_keeps_only_its_newest_shapes(store, store_url, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_SHAPES", 2)
    await store.update_shapes("other", lambda _: {"a": b"other"})
    for name in ("a", "b", "c\0"):
        sql(store_url, "UPDATE toolcell_notes SET expires_at = expires_at - 1000")
        kept = await store.update_shapes("acme", lambda _, name=name: {name: name.encode()})
    assert kept == [b"b", b"c\0"]
    assert len(sql(store_url, "SELECT 1 FROM toolcell_notes")) == 3
