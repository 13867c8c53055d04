"""What code that has escaped the sandbox can still do in a worker."""

import json
import os
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux confines workers")

PROGRAM = """
import json, os, pathlib, socket, subprocess, sys
from toolcell.workers.confinement import confine
attempts, program, confined = json.loads(sys.argv[1])
mechanisms = confine(program and pathlib.Path(program)) if confined else ()
def works(code):
    try:
        exec(code)
    except OSError:
        return False
    return True
print(json.dumps([mechanisms, [name for name, code in attempts.items() if works(code)]]))
"""


def try_all(attempts, program, *, confined):
    command = [sys.executable, "-c", PROGRAM, json.dumps([attempts, program, confined])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("program", [None, "/bin/true"], ids=["wasm", "monty"])
@pytest.mark.parametrize("mechanism", ["landlock", "seccomp"])
def test_a_confined_process_reaches_nothing_of_the_service(tmp_path, mechanism, program):
    (secret := tmp_path / "secret").write_text("token")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = {
            "landlock": {
                "read": f"open({str(secret)!r}).read()",
                "write": f"open({str(tmp_path / 'new')!r}, 'w').close()",
                "list": f"os.listdir({str(tmp_path)!r})",
                "environment": f"open('/proc/{os.getpid()}/environ').read()",
                "program": "subprocess.run(['/bin/sh', '-c', ':'])",
            },
            "seccomp": {
                "tcp": f"socket.create_connection({listener.getsockname()}).close()",
                "udp": "socket.socket(type=socket.SOCK_DGRAM).close()",
                "datagram pair": "socket.socketpair(type=socket.SOCK_DGRAM)",
                "chmod": f"os.chmod({str(secret)!r}, 0o600)",
            },
        }[mechanism]
        assert try_all(attempts, program, confined=False)[1] == list(attempts)
        mechanisms, worked = try_all(attempts, program, confined=True)
    if mechanism not in mechanisms:
        pytest.skip(f"this kernel has no {mechanism}")
    assert worked == []
