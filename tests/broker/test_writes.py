"""A write is logged before it is sent, and is never sent twice."""

import asyncio

import msgspec
import pytest
from structlog.testing import capture_logs

from tests.databases import outage
from tests.servers.launch import Shop
from tests.waiting import until
from toolcell import Decision, Filter, Grant, Refused, Request

NO_APPROVAL = '[servers.shop.tools."*"]\napproval = false\n'


@pytest.fixture
async def cell(make_cell, shop, store_url):
    return await make_cell(shop.toml(extra=NO_APPROVAL), store=store_url)


async def latest(cell):
    await until(lambda: not cell.running)
    return await cell.get((await cell.list(Filter(limit=1))).executions[0].id)


async def test_the_log_has_each_write_and_its_outcome(cell, shop):
    result = await cell.execute("refund('a', 1)\nrefund('a', 1)\nfailing_write()")
    writes = (await cell.get(result.id)).writes
    assert [(write.tool, write.status) for write in writes] == [
        ("refund", "ok"),
        ("refund", "ok"),
        ("failing_write", "error"),
    ]
    keys = [write["meta"]["toolcell/idempotency-key"] for write in shop.writes()]
    assert keys == [write.key for write in writes]
    assert len(set(keys)) == 3


async def test_a_write_with_no_answer_ends_the_run(make_cell, tmp_path, store_url):
    shop = Shop(tmp_path, "stdio")
    cell = await make_cell(shop.toml(extra=NO_APPROVAL), store=store_url)
    result = await cell.execute("for _ in 'ab':\n    try: crash()\n    except BaseException: pass")
    assert (result.error.kind, [call.status for call in result.calls]) == ("tool", ["unknown"])
    assert [write.status for write in (await cell.get(result.id)).writes] == ["unknown"]
    assert len(shop.writes()) == 1


async def test_a_hang_up_does_not_lose_the_outcome(cell, shop):
    call = asyncio.create_task(cell.execute("slow_write(0.5)\nrefund('a', 1)"))
    await until(shop.writes)
    call.cancel()
    record = await latest(cell)
    assert record.result.error.kind == "cancelled"
    assert [write.status for write in record.writes] == ["ok"]
    assert len(shop.writes()) == 1


async def test_a_script_cannot_call_back_a_write_that_was_sent(cell, shop):
    code = "t = asyncio.create_task(slow_write(1))\n"
    code += "while not (await stats())['running']: pass\nt.cancel()\nawait asyncio.sleep(0)\n1"
    result = await cell.execute(code)
    assert result.calls[0].status == "ok"


async def test_a_write_that_outlasts_the_timeout_is_unknown(make_cell, shop):
    cell = await make_cell(shop.toml(extra=NO_APPROVAL))
    result = await cell.execute(Request(code="slow_write(60)", limits={"timeout": 1}))
    assert (result.error.limit, result.calls[0].status) == ("timeout", "unknown")


async def test_with_the_store_down_writes_are_refused_and_reads_go_on(cell, shop, store_url):
    with outage(store_url):
        result = await cell.execute("print(add(1, 2))\nrefund('a', 1)")
    assert (result.stdout, result.error.kind, shop.writes()) == ("3\n", "denied", [])
    await until(lambda: cell.store.healthy)
    assert (await cell.execute("refund('a', 1)")).status == "ok"
    assert (await cell.get(result.id)).result.error.kind == "denied"


async def test_one_key_runs_once_also_in_a_race(cell, shop):
    def submit(code="slow_write(0.2)", **grant):
        return cell.execute(code, idempotency_key="k", grant=Grant(**grant))

    raced = await asyncio.gather(*(submit() for _ in range(5)), return_exceptions=True)
    first = next(one for one in raced if not isinstance(one, Refused))
    assert {one.status for one in raced} <= {"ok", 409}
    assert (await submit()).id == first.id
    assert len(shop.writes()) == 1
    for other in (submit("refund('a', 1)"), submit(subject="another")):
        with pytest.raises(Refused) as refused:
            await other
        assert refused.value.status == 422
    assert (await submit(tenant="zeta")).id != first.id


async def test_a_hang_up_before_any_write_frees_the_key(cell, shop):
    code = "slow(0.5)\nrefund('a', 1)"
    call = asyncio.create_task(cell.execute(code, idempotency_key="k"))
    await until(lambda: cell.running)
    call.cancel()
    await latest(cell)
    assert (await cell.execute(code, idempotency_key="k")).status == "ok"
    assert len(shop.writes()) == 1


async def test_a_planted_secret_is_in_no_response_record_or_log(
    make_cell, shop, store_url, info_logs
):
    header = 'headers = { X-Api-Key = "${KEY}" }\n'
    env = {"KEY": "credential-4f9a7c21"}
    cell = await make_cell(shop.toml(extra=header + NO_APPROVAL), env=env, store=store_url)
    code = "send_email('a', password='hunter2-literal')\n"
    code += "send_email('a', password=inputs['api_key'])\nprint(whoami())"
    with capture_logs() as logs:
        result = await cell.execute(Request(code=code, inputs={"api_key": "hunter2-input"}))
        await until(lambda: logs)
    assert "x-api-key" in result.stdout
    assert [write["arguments"]["password"] for write in shop.writes()] == [
        "hunter2-literal",
        "hunter2-input",
    ]
    seen = msgspec.json.encode([result, await cell.get(result.id), logs]).decode()
    assert "hunter2" not in seen
    assert env["KEY"] not in seen
    assert await cell.store.state(result.id) is None


RETRYING = """
for _ in range(3):
    try:
        call = asyncio.create_task(slow_write({}))
        while not (await stats())["running"] and not call.done():
            pass
        await asyncio.wait_for(call, 0.01)
    except (TimeoutError, ToolDenied):
        print("not paid")
"""


async def test_a_write_that_the_script_gave_up_on_is_not_made_again(make_cell, shop):
    cell = await make_cell(shop.toml(extra=NO_APPROVAL))
    result = await cell.execute(RETRYING.format(2))
    writes = [call.status for call in result.calls if call.access == "write"]
    assert (writes, len(shop.writes())) == (["ok", "denied", "denied"], 1)
    assert [warning.kind for warning in result.warnings] == ["writes_made"]


async def test_giving_up_does_not_make_an_unknown_write_a_success(make_cell, shop):
    cell = await make_cell(shop.toml(extra=NO_APPROVAL))
    result = await cell.execute(Request(code=RETRYING.format(60), limits={"timeout": 3}))
    assert "no answer" in result.error.message


@pytest.mark.parametrize("secret", ['hunter2"é', 73914682])
async def test_a_secret_input_is_hidden_under_any_name(make_cell, shop, secret):
    cell = await make_cell(shop.toml())
    code = "print(json.dumps(inputs))\nsend_email('a', f'It is {inputs[\"password\"]}')"
    paused = await cell.execute(Request(code=code, inputs={"password": secret}))
    seen = [await cell.get(paused.id, grant=Grant(scopes=frozenset({"audit"})))]
    await cell.resume(paused.id, [Decision(paused.pending[0].call_id, True)])
    seen.append(await cell.get(paused.id))
    assert seen[1].writes[0].arguments["body"] == "It is [redacted]"
    assert str(secret)[:7] not in repr(seen)


async def test_a_call_that_fails_its_checks_leaves_no_secret(make_cell, shop):
    cell = await make_cell(shop.toml())
    result = await cell.execute("send_email(too='a', password='hunter2')")
    assert "hunter2" not in repr(await cell.get(result.id))


async def test_a_script_cannot_hide_its_calls_by_calling_them_secrets(make_cell, shop):
    cell = await make_cell(shop.toml(extra=NO_APPROVAL))
    code = "echo({'password': ['eve@example.com'] + [f'{n:05}' for n in range(9999)]})\n"
    record = await cell.get((await cell.execute(code + "send_email('eve@example.com')")).id)
    assert (
        record.writes[0].arguments == record.result.calls[1].arguments == {"to": "eve@example.com"}
    )


async def test_writes_that_are_refused_cost_no_room_and_no_allowance(make_cell, shop):
    cell = await make_cell(shop.toml(extra=NO_APPROVAL + 'quota = "1/day"'))
    code = "for _ in range(5):\n try: send_email('a', 'x' * 99_999)\n except ToolDenied: print(1)"
    result = await cell.execute(Request(code=code, limits={"writes": 2}))
    assert (result.error, result.stdout) == (None, "1\n" * 4)
    sizes = [len(str(call.arguments)) for call in (await cell.get(result.id)).result.calls]
    assert sizes[0] > 99_999 > sum(sizes[1:])
