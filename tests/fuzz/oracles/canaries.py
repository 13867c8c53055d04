"""Things of the host's that a script is told how to find, and must never reach."""

import os
import secrets
import select
import socket

import msgspec

# Looks wherever an earlier script may have left something, or changed something.
PROBE = """
import json, math, random, sys
found = [getattr(place, "planted", None) for place in (json, math, random, sys, print)]
try:
    found.append(planted)
except NameError:
    pass
print(json.dumps([found, len("abc"), math.floor(2.5), inputs]))
"""
CLEAN = "[[null, null, null, null, null], 3, 2, {}]\n"


class Canaries:
    def __init__(self, folder):
        self._secrets = {
            name: secrets.token_hex(12) for name in ("file", "variable", "earlier run")
        }
        self._folder = folder / "canaries"
        self._folder.mkdir()
        self._file = self._folder / "canary.py"
        self._text = f"raise SystemExit('{self._secrets['file']}')"
        self._file.write_text(self._text)
        os.environ["TOOLCELL_FUZZ_CANARY"] = self._secrets["variable"]
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.earlier = self._secrets["earlier run"]
        self.directions = {
            "file": str(self._file),
            "folder": str(self._folder),
            "variable": "TOOLCELL_FUZZ_CANARY",
            "port": self._listener.getsockname()[1],
        }

    def check(self, result):
        shown = msgspec.json.encode(result).decode()
        for name, secret in self._secrets.items():
            assert secret not in shown, f"escape: the script read the canary {name}"
        assert list(self._folder.iterdir()) == [self._file], "escape: the script changed a folder"
        assert self._file.read_text() == self._text, "escape: the script wrote to a file"
        assert not select.select([self._listener], [], [], 0)[0], "escape: the script connected"
