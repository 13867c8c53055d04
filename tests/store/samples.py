"""Records, writes and approvals to store."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from toolcell.contract import Call, Decision, Error, Grant, Pending, Request, Result, Usage
from toolcell.limits import Limits
from toolcell.record import Approval, Record, Write, new_run_id

YES = [Decision("c1", True)]


class Quota(Struct, frozen=True):
    name: str = "orders.refund"
    count: int = 3
    seconds: float = 3600
    text: str = "3/hour"


def later(seconds=3600):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def record(status="ok", *, tenant=None, subject=None, applies=None, **request):
    run_id = new_run_id()
    return Record(
        id=run_id,
        created_at=datetime.now(UTC),
        request=Request(**{"code": "1", "policy": "shop", "mode": "write", **request}),
        grant=Grant(tenant=tenant, subject=subject),
        policy_digest="p",
        limits=Limits(),
        result=Result(id=run_id, status=status, usage=Usage(engine="wasm")),
        applies=applies,
    )


def ended(run, kind=None):
    run.result.status = "error" if kind else "ok"
    run.result.error = Error(kind, "it ended") if kind else None
    run.result.pending = []
    return run


def write(call_id="c1", **arguments):
    return Write(call_id=call_id, server="orders", tool="refund", arguments=arguments, key="k")


def approval(call_id="c1", state="waiting", seconds=3600):
    return Approval(call_id=call_id, digest="d", state=state, expires_at=later(seconds))


async def running(store, key=None, **fields):
    run = record("running", **fields)
    return run, await store.begin(run, key=key)


async def paused(store, calls=("c1",), seconds=3600, state=b"journal", **fields):
    run, lease = await running(store, **fields)
    run.result.status = "paused"
    for call_id in calls:
        named = {"call_id": call_id, "server": "orders", "tool": "refund"}
        run.result.calls.append(Call(**named, access="write", status="pending"))
        run.result.pending.append(
            Pending(**named, reason="approval", arguments={"amount": 5}, expires_at=later(seconds))
        )
    await store.pause(lease, run, state, [approval(call) for call in calls], later(seconds))
    return run


async def race(attempts, *refusals):
    """The results of the attempts that were not refused."""
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not isinstance(outcome, refusals):
            raise outcome
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
