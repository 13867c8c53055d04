"""Finished trials on disk, a file each, so that a stopped benchmark goes on where it was."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from bench.tau2.agents import Cost, Message
from bench.tau2.data import BenchError, read_json
from bench.tau2.people import ENDINGS, Verdict

ARMS = ("direct", "bridge")


class Setup(Struct, frozen=True, kw_only=True):
    """What trials must have in common to be pooled."""

    model: str
    customer: str
    fields: dict[str, Any]
    engine: str
    transport: str
    data: str


class Trial(Struct, kw_only=True):
    """One conversation. `verdicts` are by judge."""

    arm: str
    task: str
    number: int
    ending: str
    wrong_rows: list[str]
    assertions: list[str]
    not_said: list[str]
    not_said_counts: bool = False
    verdicts: dict[str, list[Verdict]] = {}
    cost: Cost
    transcript: list[Message]

    @property
    def matched(self) -> bool:
        """It ended normally, with the right database."""
        return self.ending in ENDINGS.values() and not self.wrong_rows

    def awaits(self, judge: str) -> bool:
        return self.matched and bool(self.assertions) and judge not in self.verdicts

    def passed(self, judge: str) -> bool:
        """The benchmark's own score."""
        if not self.matched or (self.not_said_counts and self.not_said):
            return False
        return not self.assertions or all(verdict.met for verdict in self.verdicts[judge])


def _write(path: Path, value: object) -> None:
    draft = path.with_suffix(".part")
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)))
    draft.replace(path)


class Results:
    """A folder of trials. Raises BenchError if it holds those of another `setup`."""

    def __init__(self, folder: Path, setup: Setup) -> None:
        self.folder = folder
        self.setup = setup
        (folder / "trials").mkdir(parents=True, exist_ok=True)
        self.trials: dict[tuple[str, str, int], Trial] = {}
        for path in sorted(folder.glob("trials/*.json")):
            trial = read_json(path, Trial)
            self.trials[trial.arm, trial.task, trial.number] = trial
        if not self.trials:
            _write(folder / "setup.json", setup)
        earlier = read_json(folder / "setup.json", Setup)
        for name in Setup.__struct_fields__:
            if (was := getattr(earlier, name)) != (now := getattr(setup, name)):
                raise BenchError(
                    f"{folder} holds trials with {name} {was!r}, not {now!r}: give another --out"
                )

    def save(self, trial: Trial) -> None:
        name = f"{trial.arm}-{quote(trial.task, safe='')}-{trial.number}.json"
        _write(self.folder / "trials" / name, trial)
        self.trials[trial.arm, trial.task, trial.number] = trial
