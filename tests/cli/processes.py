"""Real `toolcell` processes."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.request

TOOLCELL = [sys.executable, "-m", "toolcell"]


@contextlib.contextmanager
def service(*options, env=None):
    """A serving process and its URL."""
    command = [*TOOLCELL, "serve", "--port", "0", "--drain", "20s", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.terminate()
            process.wait(60)


def fetch(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=60) as response:
        return response.read().decode()


def post(url, **body):
    return json.loads(fetch(url, body))


def wait_until(condition, within=60):
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value
