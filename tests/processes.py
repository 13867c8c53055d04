"""Finding the processes that run scripts."""

import contextlib

import psutil


def script_workers(engine="", *, of=None):
    """The live workers of process `of`, or of this one."""
    found = []
    for child in psutil.Process(of).children():
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if "toolcell.workers.main" in command and f'"engine":"{engine}' in command:
                found.append(child)
    return found


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
