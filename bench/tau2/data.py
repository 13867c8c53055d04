"""The benchmark's files, as its repository ships them."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")
Row = dict[str, Any]

IN_CHECKOUT = Path("data/tau2/domains/retail")


class BenchError(Exception):
    """The benchmark cannot go on. The message is one line, for the user."""


class Tables(Struct, frozen=True):
    products: dict[str, Row]
    users: dict[str, Row]
    orders: dict[str, Row]


class Action(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]


class Criteria(Struct, frozen=True):
    reward_basis: list[str]
    actions: list[Action] | None = None
    communicate_info: list[str] | None = None
    nl_assertions: list[str] | None = None


class Instructions(Struct, frozen=True):
    reason_for_call: str
    task_instructions: str = ""
    known_info: str | None = None
    unknown_info: str | None = None


class Scenario(Struct, frozen=True):
    instructions: Instructions | str
    persona: str | None = None


class Task(Struct, frozen=True):
    id: str
    user_scenario: Scenario
    evaluation_criteria: Criteria
    initial_state: Any = None

    def __post_init__(self) -> None:
        basis = set(self.evaluation_criteria.reward_basis)
        if "DB" not in basis or basis - {"DB", "NL_ASSERTION", "COMMUNICATE"}:
            raise ValueError(f"task {self.id} is scored by {sorted(basis)}, which is not supported")
        if self.initial_state is not None:
            raise ValueError(f"task {self.id} has an initial_state, which is not supported")

    @property
    def actions(self) -> list[Action]:
        return self.evaluation_criteria.actions or []

    @property
    def assertions(self) -> list[str]:
        """The sentences that a judge must find true for this task to score."""
        criteria = self.evaluation_criteria
        return (criteria.nl_assertions or []) if "NL_ASSERTION" in criteria.reward_basis else []


class Reply(Struct, frozen=True):
    """What one call gave: its `result`, or its `error`."""

    tool: str
    result: str | None = None
    error: str | None = None


class Change(Struct, frozen=True):
    table: str
    key: str
    record: Row


class Outcome(Struct, frozen=True):
    """What a task's reference calls give on a fresh database."""

    id: str
    actions: list[Reply]
    changes: list[Change]


def differing_rows(ours: Sequence[Change], theirs: Sequence[Change]) -> list[str]:
    """Where two copies of one database differ. List order and every digit of a float count."""

    def rows(changes: Sequence[Change]) -> set[tuple[str, str]]:
        return {(f"{c.table}/{c.key}", json.dumps(c.record, sort_keys=True)) for c in changes}

    return sorted({name for name, _ in rows(ours) ^ rows(theirs)})


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BenchError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BenchError(f"{path}: not UTF-8 text") from None


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=shape)
    except msgspec.DecodeError as error:
        raise BenchError(f"{path}: {error}") from None


class Data:
    """The retail folder, or a checkout that holds it. Each method raises BenchError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / IN_CHECKOUT if (folder / IN_CHECKOUT).is_dir() else folder
        if not (self.folder / "db.json").is_file():
            raise BenchError(
                f"{folder} has no db.json: give a checkout of tau2-bench, or its {IN_CHECKOUT}"
            )

    def tables(self) -> Tables:
        return read_json(self.folder / "db.json", Tables)

    def rules(self) -> str:
        """What the agent is told to keep to."""
        return read_text(self.folder / "policy.md")

    def tasks(self, split: str | None = None, ids: Sequence[str] = ()) -> list[Task]:
        tasks = {task.id: task for task in read_json(self.folder / "tasks.json", list[Task])}
        if split is not None:
            splits = read_json(self.folder / "split_tasks.json", dict[str, list[str]])
            if split not in splits:
                raise BenchError(f"no split {split!r}: there are {', '.join(splits)}")
            ids = splits[split]
        elif not ids:
            ids = list(tasks)
        if unknown := [name for name in ids if name not in tasks]:
            raise BenchError(f"tasks.json has no task {', '.join(map(repr, unknown))}")
        if not ids:
            raise BenchError("there is no task to run")
        return [tasks[name] for name in dict.fromkeys(ids)]

    def digest(self) -> str:
        """Changes with anything that a conversation or its score depends on."""
        content = msgspec.json.encode([self.tables(), self.tasks(), self.rules()])
        return hashlib.sha256(content).hexdigest()[:16]
