"""A script that computes for long gives way to short ones, and to the service itself."""

import contextlib
import os
import sys

LONG_RUN = 0.05
"""Seconds of CPU time."""

# Elsewhere a priority belongs to the whole process.
CAN_DEMOTE = sys.platform == "linux"

_STEPS_DOWN = 10


def demote(thread: int) -> None:
    """Put a thread, by its native id, below the calling one. It cannot be raised again."""
    with contextlib.suppress(OSError):
        own = os.getpriority(os.PRIO_PROCESS, 0)
        os.setpriority(os.PRIO_PROCESS, thread, own + _STEPS_DOWN)
