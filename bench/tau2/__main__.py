import asyncio

from bench.tau2.commands import run

try:
    raise SystemExit(asyncio.run(run()))
except KeyboardInterrupt:
    raise SystemExit(130) from None
