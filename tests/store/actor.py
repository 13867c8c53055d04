"""A process that uses a store and comes to harm: `python -m tests.store.actor ACT URL [ARG]`."""

import asyncio
import os
import resource
import signal
import sys

from tests.store.samples import Quota, record, running, write
from tests.waiting import until
from toolcell.store import QuotaExceeded, Store, StoreError, Unavailable, writes


def say(*words):
    print(*words, flush=True)


async def crowd(url):
    """Open a new store at the same moment as others, and compete for a key and a quota."""
    import alembic.command  # noqa: F401

    say("ready")
    sys.stdin.readline()
    async with Store(url) as store:
        _, outcome = await running(store, key="k")
        won = not hasattr(outcome, "result")
        _, lease = await running(store)
        granted = 0
        for number in range(10):
            store.add(record())
            try:
                await store.log_write_intent(lease, write(f"c{number}"), quotas=[Quota(count=12)])
                granted += 1
            except QuotaExceeded:
                pass
    say(int(won), granted)


async def signal_self(url, name, point):
    """Send this process a signal inside the intent's transaction, or just after its commit."""

    def send_signal():
        # Aimed at this thread: with os.kill it could run on and commit before it is stopped.
        signal.raise_signal(signal.Signals[name])

    async with Store(url, lease=2) as store:
        run, lease = await running(store, key="k")
        say(run.id)
        use, wait = writes.use_quotas, store._database.wait

        def use_then_send_signal(*arguments):
            use(*arguments)
            send_signal()

        async def wait_then_send_signal(job, *size):
            store._database.wait = wait
            await wait(job, *size)
            send_signal()

        if point == "inside":
            writes.use_quotas = use_then_send_signal
        else:
            store._database.wait = wait_then_send_signal
        try:
            await store.log_write_intent(lease, write(), quotas=[Quota(count=1)])
            say("send")
        except StoreError:
            say("refused")
        await until(lambda: not store.queued)


async def fill(url):
    """Meet a limit on file size, as on a full disk, and then see it lifted."""
    async with Store(url) as store:
        _, lease = await running(store)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(store.name + "-wal"), limits[1]))
        store.add(record())
        try:
            await store.log_write_intent(lease, write("lost"))
        except Unavailable:
            say("refused", store.healthy)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await until(lambda: store.healthy and not store.queued)
        await store.log_write_intent(lease, write("kept"))


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
