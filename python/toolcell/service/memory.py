"""How much memory there is and is in use, and giving back what is no longer needed."""

import contextlib
import ctypes
import sys
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def default_max_memory() -> int:
    most = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            most = min(most, int(Path(path).read_text()))
    return most * 3 // 4


def private_bytes(pid: int | None) -> int:
    """Every instance maps the same snapshot, which a plain RSS would count each time."""
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def trim_heap() -> None:
    """glibc keeps freed memory for as long as anything above it in the heap is in use."""
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
