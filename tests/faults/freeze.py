"""`python -m tests.faults.freeze VERSION` saves what a release writes, in frozen/VERSION.

Copy the last folder's policies and skills there, and run this with that release installed. It adds
a lock file, a dump of a store, and the values that must not change. Users have such files on disk,
so a folder never changes afterwards. Nor may the definitions of the shop's tools that it locks.
"""

import asyncio
import gzip
import json
import shlex
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.databases import connect
from tests.servers.launch import Shop
from toolcell import Decision, Grant, Request, Settings, Toolcell, load_policy
from toolcell.contract import ToolSpec
from toolcell.policy import session_value
from toolcell.policy.lock import lock
from toolcell.upstream import Upstreams

FROZEN = Path(__file__).with_name("frozen")
ENV = {"SHOP_TOKEN": "tok-51d0c7e2"}
ANN = Grant(subject="ann", tenant="acme ü", claims={"desk": 7})
BOB = Grant(subject="bob", tenant=ANN.tenant, scopes=frozenset({"approve", "audit"}))
INPUTS = {"who": "Zoë", "api_key": "key-8c1f40aa", "iban": "CH93-0076"}
ASK_USER = ToolSpec(name="ask_user", input_schema={"properties": {"text": {"type": "string"}}})

MIXED = """
import random
from datetime import datetime
total = sum(row['amount'] for row in paginate(list_rows, n=15))
a, b = await asyncio.gather(add(1, 2), add(3, 4))
try:
    fail()
except ToolError:
    await asyncio.sleep(0.01)
note = f"{inputs['who']} {datetime.now().year} {random.randrange(10**6)}"
print(note)
send_email('ann', password='not for the record')
refund('o1', total + a + b, reason=note)
total + a + b
"""
GATHERED = """
calls = [refund(order, 1) for order in ('o1', 'o2', 'o3')]
[done['order_id'] for done in await asyncio.gather(*calls)]
"""
# Each is left paused, once on each engine.
PAUSED = {
    "mixed": MIXED,
    "gathered": GATHERED,
    # 0.1.0 made these calls one at a time, because of the comment.
    "gathered_in_turn": "# exec" + GATHERED,
    "all_pages": "rows = paginate(list_rows, n=25)\nrefund('o1', len(rows))['amount']",
    "between_pages": """
seen = 0
for row in paginate(list_rows, n=25):
    seen += 1
    if row['id'] in (3, 14):
        refund(f"o{row['id']}", seen)
seen
""",
    "some_pages": """
from itertools import islice
rows = paginate(list_rows, n=45)
refund('o1', len(list(islice(rows, 12))))['amount']
""",
    "secret": "refund('o1', 2, reason=inputs['api_key'])\nlen(inputs['iban'])",
    "second_pause": "refund('o1', 1)\nrefund('o2', 2)['amount']",
    "client": "send_email('ann')\nrefund('o1', int(ask_user(text='How much?')))['amount']",
}
KEYED = Request(code="slow_write(0, inputs['who'])", inputs=INPUTS, policy="shop", session="keyed")

# Nothing may wait for years, so every deadline is moved on by a century.
POSTPONE = """
UPDATE toolcell_approvals SET expires_at = expires_at + 3155760000000;
UPDATE toolcell_runs SET deadline = deadline + 3155760000000;
UPDATE toolcell_notes SET expires_at = expires_at + 3155760000000;
UPDATE toolcell_quota_uses
    SET used_at = used_at + 3155760000000, expires_at = expires_at + 3155760000000;
UPDATE toolcell_approvals SET body = postponed(body);
UPDATE toolcell_runs SET body = postponed(body);
UPDATE toolcell_states SET data = postponed(data);
"""


def postponed(value):
    if isinstance(value, str):
        return postponed(value.encode()).decode()
    for field in (b'"expires_at":"', b'"ended_at":"'):
        value = value.replace(field + b"20", field + b"21")
    return value


def unpack(version: str, folder: Path) -> Shop:
    """Copy a release's files to `folder`, with the script that starts the shop."""
    shutil.copytree(FROZEN / version, folder, dirs_exist_ok=True)
    # An approval is bound to the server's command, so that must not name a path or a port.
    shop = Shop(folder, "stdio")
    (folder / "shop.sh").write_text(f"exec {shlex.join(shop.command)}\n", encoding="utf-8")
    return shop


def service(folder: Path) -> Toolcell:
    policies = {name: load_policy(folder / f"{name}.toml", env=ENV) for name in ("shop", "full")}
    return Toolcell(policies, Settings(store=f"sqlite:///{folder}/store.db", retention=None))


async def lock_text(folder: Path) -> str:
    policy = load_policy(folder / "shop.toml", env=ENV, lock=False)
    async with Upstreams(policy) as upstreams:
        return lock(policy, upstreams.listings).text


def derived_values(folder: Path) -> dict:
    """Hashes that records hold, that approvals are bound to, or that servers have seen."""
    values = {"session": session_value(ANN, "chat-1")}
    for file in sorted(folder.glob("*.toml")):
        policy = load_policy(file, env=ENV)
        values[policy.name] = policy.digest
        values |= {f"{policy.name}.{name}": one.address for name, one in policy.servers.items()}
    return values


async def fill(cell: Toolcell) -> None:
    """A run's session names its case and its engine."""

    async def run(case, engine, status, code=None, **fields):
        fields = {"policy": "shop", "inputs": INPUTS, **fields}
        now = datetime(2026, 6, 1, tzinfo=UTC)
        request = Request(code=code, engine=engine, session=f"{case} {engine}", now=now, **fields)
        tools = [ASK_USER] if case == "client" else []
        result = await cell.execute(request, grant=ANN, client_tools=tools)
        assert result.status == status, (case, engine, result.error)
        return result

    async def decide(result, approve):
        decision = Decision(result.pending[0].call_id, approve, "checked")
        await cell.resume(result.id, [decision], grant=BOB)

    for engine in ("wasm", "monty"):
        for case, code in PAUSED.items():
            paused = await run(case, engine, "paused", code)
            if case == "second_pause":
                await decide(paused, True)
        await run("dry_run", engine, "ok", MIXED, mode="dry_run")
        await run("full", engine, "ok", MIXED, policy="full")
        await run("skill", engine, "ok", skill="total_amount", inputs={"n": 5}, policy="full")

    await run("redacted", "wasm", "ok", "print(inputs['api_key'])\necho({'iban': inputs['iban']})")
    await run("flow", "wasm", "ok", "get_order('o1')")
    await run("quota", "wasm", "ok", "slow_write(0)")
    await run("failed", "wasm", "error", "send_email('ann')\nfail()")
    await decide(await run("refused", "wasm", "paused", "refund('o1', 1)"), False)
    await cell.cancel((await run("cancelled", "wasm", "paused", "refund('o1', 1)")).id, grant=BOB)
    plan = await run("applied", "wasm", "ok", "refund('o1', 1)", mode="dry_run")
    await cell.apply(plan.id, grant=BOB)
    await cell.execute(KEYED, grant=ANN, idempotency_key="order 7")


async def freeze(version: str, folder: Path) -> None:
    unpack(version, folder)
    (folder / "shop.lock").write_text(await lock_text(folder), encoding="utf-8")
    async with service(folder) as cell:
        await fill(cell)
    with connect(cell.settings.store) as connection:
        connection.create_function("postponed", 1, postponed)
        connection.executescript(POSTPONE)
        dump = "\n".join(connection.iterdump())
    for name, data in {
        "shop.lock": (folder / "shop.lock").read_bytes(),
        "store.sql.gz": gzip.compress(dump.encode(), mtime=0),
        "values.json": json.dumps(derived_values(folder), indent=2).encode() + b"\n",
    }.items():
        with (FROZEN / version / name).open("xb") as file:
            file.write(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(freeze(sys.argv[1], Path(temporary)))
