"""Reads the files that a user names, and saves ours."""

import os
from pathlib import Path
from typing import Any

import click
import msgspec

from toolcell.cli.failures import Failure
from toolcell.limits import show_size


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_text(path: str, most: int) -> str:
    """A UTF-8 file of up to `most` bytes, or standard input for `-`. Raises Failure, OSError."""
    with click.open_file(path, "rb") as file:
        data: bytes = file.read(most + 1)
    if len(data) > most:
        raise Failure(f"{_name(path)}: is larger than {show_size(most)}")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Failure(f"{_name(path)}: line {line} is not UTF-8; save it as UTF-8") from None


def read_object(path: str, most: int) -> dict[str, Any]:
    """A file that holds a JSON object. Raises Failure, OSError."""
    try:
        return msgspec.json.decode(read_text(path, most), type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise Failure(f"{_name(path)}: must hold a JSON object: {error}") from None
    except RecursionError:
        raise Failure(f"{_name(path)}: is nested too deeply") from None


def save(path: Path, text: str) -> None:
    """Replace a file in one step, so that a service never loads half of it. Raises Failure."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Failure(f"{path}: cannot be written: {error.strerror}") from None
