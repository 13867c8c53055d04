"""One fuzzer's budget and counts, and the process of its own that it runs in."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec import Struct, field
from msgspec.json import decode, encode

ROOT = Path(__file__).resolve().parents[2]
# Far beyond what any case needs, so that a loaded machine is not taken for a hang.
HANG = 120


class Campaign(Struct, kw_only=True):
    """Ends at `cases` or after `seconds`. `guard` names one to disable first."""

    name: str
    seed: int
    cases: int | None = None
    seconds: float | None = None
    guard: str | None = None
    folder: str = ""
    began: float | None = None
    generated: int = 0
    executions: dict[str, int] = field(default_factory=lambda: {"wasm": 0, "monty": 0})
    seen: dict[str, int] = {}
    """How often each kind of outcome came up, which shows what the cases really reach."""
    finding: str | None = None
    """What an oracle objected to. A fuzzer that crashed or hung has none."""

    @property
    def spent(self):
        self.began = self.began or time.monotonic()
        if self.seconds is not None:
            return time.monotonic() - self.began >= self.seconds
        return self.generated >= self.cases

    def saw(self, outcome):
        self.seen[outcome] = self.seen.get(outcome, 0) + 1

    def save(self):
        Path(self.folder, "campaign.json").write_bytes(encode(self))


def conduct(campaign):
    """Gives the campaign as it ended, whether it was clean, and what its process printed."""
    with tempfile.TemporaryDirectory(prefix="toolcell-fuzz-") as folder:
        campaign.folder = folder
        campaign.save()
        env = {"PYTHONHASHSEED": "0", "HYPOTHESIS_STORAGE_DIRECTORY": folder}
        done = subprocess.run(
            [sys.executable, "-m", "tests.fuzz.worker", folder],
            cwd=ROOT,
            env=os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        ended = load(folder)
    clean = done.returncode == 0 and ended.generated > 0
    output = done.stdout.decode(errors="replace")[-20_000:] + f"\nExit status {done.returncode}"
    # It can quote hostile text.
    shown = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in output)
    return ended, clean, shown


def load(folder):
    return decode(Path(folder, "campaign.json").read_bytes(), type=Campaign)
