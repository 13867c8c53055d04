"""The lock file as the loader reads it, and the hash that pins a tool."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from msgspec import field

from toolcell.contract import ToolSpec
from toolcell.policy.document import Table
from toolcell.policy.errors import Mistake, in_file
from toolcell.policy.reading import parse_toml, read_table, read_text

LOCK_VERSION = 1

Pins = dict[str, dict[str, str]]
"""Hashes by server, then by tool."""


class _LockFile(Table, frozen=True):
    version: int
    servers: Pins = field(default_factory=dict)


def hash_json(value: Any) -> str:
    """A SHA-256 that depends on neither key order nor the Python version."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def fingerprint(spec: ToolSpec) -> str | None:
    """The hash of all that a model or a script learns of a tool; None if it nests too deeply."""
    properties = spec.input_schema.get("properties")
    definition = {
        "name": spec.name,
        "description": spec.description,
        "inputSchema": spec.input_schema,
        "outputSchema": spec.output_schema,
        "annotations": spec.annotations,
        # Positional arguments follow this order, so a new order is a new tool.
        "parameters": list(properties) if isinstance(properties, dict) else [],
    }
    try:
        return "sha256:" + hash_json(definition)
    except RecursionError:
        return None


def lock_path(policy_file: Path) -> Path:
    """Where a policy's lock file is: `refunds.lock` for `refunds.toml`."""
    return policy_file.with_suffix(".lock")


def read_pins(path: Path) -> Pins | None:
    """A lock file's hashes, or None if there is no such file. Raises PolicyError."""
    # A dangling link is an unreadable lock, and must not turn pinning off.
    if not os.path.lexists(path):
        return None
    with in_file(path):
        data = parse_toml(read_text(path))
        if data.get("version") != LOCK_VERSION:
            raise Mistake(("version",), f"expected {LOCK_VERSION}; run `toolcell lock` again")
        pins = read_table(data, _LockFile).servers
        for server, tools in pins.items():
            for tool, digest in tools.items():
                if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
                    problem = "is not a hash; run `toolcell lock` again"
                    raise Mistake(("servers", server, tool), problem)
        return pins
