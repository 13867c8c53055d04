"""`python -m tests.faults.freeze NAME` writes frozen/NAME.sql: a store with unfinished business.

Add one, and list it in test_upgrades.py, whenever what the service stores changes. The old ones are
what users have on disk, so they never change, and neither do the policy and the script below.
"""

import asyncio
import shlex
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.databases import connect
from tests.servers.launch import Shop
from toolcell import Grant, Request, Settings, Toolcell, parse_policy

FROZEN = Path(__file__).with_name("frozen")
ANN = Grant(subject="ann", tenant="acme ü", claims={"desk": 7})

# An approval is bound to the server's command, so that must not name a path or a port.
POLICY = """
version = 1

[servers.shop]
command = ["sh", "shop.sh"]
read = ["add", "list_rows", "fail"]
write = ["refund", "send_email"]

[servers.shop.tools.send_email]
approval = false

[servers.shop.tools.refund]
bind_arguments = { tenant_id = "tenant", request_id = "idempotency_key" }
"""
SCRIPT = """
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
"""
# No policy lets a run wait for years, so its deadlines are moved on by a century.
POSTPONE = """
UPDATE toolcell_approvals SET expires_at = expires_at + 3155760000000;
UPDATE toolcell_runs SET deadline = deadline + 3155760000000;
UPDATE toolcell_approvals SET body = replace(body, '"expires_at":"20', '"expires_at":"21');
UPDATE toolcell_runs SET body = replace(body, '"expires_at":"20', '"expires_at":"21');
UPDATE toolcell_runs SET body = replace(body, '"ended_at":"20', '"ended_at":"21');
"""


def service(folder: Path) -> tuple[Toolcell, Shop]:
    shop = Shop(folder, "stdio")
    (folder / "shop.sh").write_text(f"exec {shlex.join(shop.command)}\n", encoding="utf-8")
    settings = Settings(store=f"sqlite:///{folder}/store.db", retention=None)
    return Toolcell(parse_policy(POLICY, folder=folder), settings), shop


async def freeze(folder: Path, name: str) -> None:
    cell, _ = service(folder)
    fixed = {"code": SCRIPT, "inputs": {"who": "Zoë"}, "now": datetime(2026, 6, 1, tzinfo=UTC)}
    async with cell:
        for engine in ("wasm", "monty"):
            for mode, status in (("write", "paused"), ("dry_run", "ok")):
                request = Request(engine=engine, mode=mode, session=engine, **fixed)
                result = await cell.execute(request, grant=ANN, idempotency_key=engine + mode)
                assert result.status == status, result.error
    with (
        connect(cell.settings.store) as connection,
        (FROZEN / f"{name}.sql").open("x", encoding="utf-8") as dump,
    ):
        connection.executescript(POSTPONE)
        dump.writelines(f"{line}\n" for line in connection.iterdump())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(freeze(Path(temporary), sys.argv[1]))
