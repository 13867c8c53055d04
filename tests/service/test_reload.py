"""A run keeps its policy through a reload, and each write is checked against the one in force."""

import asyncio
import signal

import pytest

from tests.faults.server import Server
from tests.waiting import shop_stats, until
from toolcell import Decision, PolicyError, Refused, Request, Settings, Toolcell

REFUND = "[servers.shop.tools.refund]\n"
WAIVED = REFUND + "approval = false\n"
# Its read ends only when a second one starts, which `release` does.
HELD = "mcp.shop.slow(60, until_running=2)\n"


@pytest.fixture
def save(tmp_path, shop):
    (tmp_path / "policies").mkdir()

    def save(extra=WAIVED, *, top="", name="shop", **tools):
        text = f"version = 1\n{top}\n{shop.toml(extra=extra, **tools)}"
        (tmp_path / "policies" / f"{name}.toml").write_text(text)

    return save


@pytest.fixture
async def cell(tmp_path, save):
    save()
    settings = Settings(store=f"sqlite:///{tmp_path}/runs.db")
    async with Toolcell(tmp_path / "policies", settings) as cell:
        yield cell


@pytest.fixture
def across_a_reload(cell, make_cell, shop):
    """The result of a script that starts before the reload, and does its work after it."""

    async def run(code):
        other = await make_cell(shop.toml())
        await shop_stats(other, reset=True)
        held = cell.submit(Request(code=HELD + code, session="chat"))

        async def is_held():
            return (await shop_stats(other))["running"]

        await until(is_held)
        assert await cell.reload() == []
        await other.execute(HELD)
        return await held.result()

    return run


async def test_a_new_run_gets_the_new_policy(cell, save):
    told = []
    cell.subscribe(told.append)
    save(read=["tick"], write=["refund"])
    assert await cell.reload() == []
    assert (await cell.execute("mcp.shop.add(1, 2)")).error.kind == "denied"
    assert "shop" in told


@pytest.mark.parametrize("top", ["colour = ", r'skills = "a\u0000b"'])
async def test_a_policy_that_fails_to_load_stays_and_the_others_change(cell, save, top):
    save(top=top)
    save(name="second")
    (error,) = await cell.reload()
    assert "shop.toml" in error
    assert sorted(cell.policies) == ["second", "shop"]
    assert (await cell.execute(Request(code="mcp.shop.add(1, 2)", policy="shop"))).result == 3


async def test_skills_are_loaded_again(cell, save, tmp_path):
    (skills := tmp_path / "policies" / "skills").mkdir()
    save(top='skills = "skills"')
    for value in (1, 2):
        source = f'def answer() -> int:\n    """The answer."""\n    return {value}\n'
        (skills / "answer.py").write_text(source)
        assert await cell.reload() == []
        assert (await cell.execute("skills.answer()")).result == value


async def test_a_run_keeps_its_policy_for_reads(across_a_reload, save):
    save(read=["tick"], write=["refund"])
    assert (await across_a_reload("mcp.shop.add(1, 2)")).result == 3


@pytest.mark.parametrize(
    "change",
    [
        {"extra": "", "read": ["slow"], "write": []},
        {"extra": WAIVED + 'arguments = { amount = { type = "number", maximum = 1 } }'},
        {"extra": WAIVED + "[limits]\nwrites = 0"},
    ],
    ids=["removed", "rule", "limit"],
)
async def test_a_write_that_the_new_policy_denies_is_not_sent(across_a_reload, save, shop, change):
    save(**change)
    result = await across_a_reload("mcp.shop.refund('o1', 5)")
    assert (result.error.kind, shop.writes()) == ("denied", [])


async def test_a_write_that_now_needs_approval_waits_for_it(across_a_reload, cell, save, shop):
    save("")
    paused = await across_a_reload("mcp.shop.refund('o1', 5)")
    assert (paused.status, shop.writes()) == ("paused", [])
    done = await cell.resume(paused.id, [Decision(paused.pending[0].call_id, True)])
    assert (done.status, len(shop.writes())) == ("ok", 1)


async def test_writes_that_wait_for_their_turn_are_decided_again(cell, save, shop):
    save('[servers.shop.tools."*"]\napproval = false', top="max_parallel = 1")
    await cell.reload()
    run = cell.submit("await asyncio.gather(slow_write(2), refund('a', 1), refund('b', 1))")
    await until(shop.writes)
    save("[servers.shop.tools.slow_write]\napproval = false")
    await cell.reload()
    assert [call.tool for call in (await run.result()).pending] == ["refund", "refund"]
    assert len(shop.writes()) == 1


async def test_a_new_flow_sees_what_an_older_run_reads(across_a_reload, cell, save, shop):
    save(WAIVED + '[[flows]]\nfrom = "shop.add"\nto = "shop.refund"\naction = "deny"')
    await across_a_reload("mcp.shop.add(1, 2)")
    later = await cell.execute(Request(code="mcp.shop.refund('o1', 5)", session="chat"))
    assert (later.error.kind, shop.writes()) == ("denied", [])


async def test_a_looser_policy_gives_a_run_in_progress_nothing(across_a_reload, cell, save, shop):
    save("")
    await cell.reload()
    save(WAIVED)
    assert (await across_a_reload("mcp.shop.refund('o1', 5)")).status == "paused"
    assert shop.writes() == []


async def test_a_read_that_became_a_write_is_denied(across_a_reload, save):
    save(write=["refund", "add"])
    assert (await across_a_reload("mcp.shop.add(1, 2)")).error.kind == "denied"


async def test_a_write_is_denied_once_its_policy_is_gone(
    across_a_reload, cell, save, shop, tmp_path
):
    (tmp_path / "policies" / "shop.toml").unlink()
    save(name="second")
    result = await across_a_reload("mcp.shop.refund('o1', 5)")
    assert (result.error.kind, shop.writes()) == ("denied", [])
    with pytest.raises(Refused):
        await cell.execute(Request(code="1", policy="shop"))


async def test_a_policy_that_came_from_no_path_cannot_be_reloaded(make_cell):
    with pytest.raises(PolicyError, match="reload_from"):
        await (await make_cell()).reload()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
async def test_sighup_reloads_every_serving_process(tmp_path, shop, workers):
    async with Server(tmp_path, shop.toml(), workers=workers) as server:

        async def signalled(text, event):
            before = server.log.read_text().count("policies_reloaded")
            (tmp_path / "policy.toml").write_text(text)
            server.process.send_signal(signal.SIGHUP)
            await until(
                lambda: server.log.read_text().count("policies_reloaded") == before + workers
            )
            assert event in server.log.read_text()
            runs = await asyncio.gather(*(server.run("mcp.shop.add(1, 2)") for _ in range(8)))
            return {run["status"] for run in runs}

        assert await signalled("version = ", "policy_not_reloaded") == {"ok"}
        assert await signalled("version = 1", "policies_reloaded") == {"error"}
