"""Runs in pyeryx's own environment. Each line in, `[path, count, gap]`, gets a line of timings."""

import json
import sys
import time

import eryx

factory = eryx.SandboxFactory()
pool = factory.create_pool(max_size=8, min_idle=4)


def pooled(code: str) -> object:
    with pool.acquire() as sandbox:
        return sandbox.execute(code).stdout


PATHS = {"pool": pooled, "factory": lambda code: factory.create_sandbox().execute(code).stdout}

for line in sys.stdin:
    path, count, gap = json.loads(line)
    samples = []
    for _ in range(count):
        if gap:
            time.sleep(gap)
        began = time.perf_counter()
        printed = PATHS[path]("print(1)")
        samples.append(time.perf_counter() - began)
        if printed not in ("1", "1\n", b"1", b"1\n"):
            sys.exit(f"pyeryx printed {printed!r}")
    print(json.dumps(samples), flush=True)
