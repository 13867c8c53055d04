"""The command line. A command imports what it needs when it runs, so that others start at once."""

import gc
import io
import os
import sys

from toolcell.cli.commands import toolcell
from toolcell.cli.failures import INTERRUPTED

__all__ = ["main", "toolcell"]


def main() -> None:
    """The `toolcell` program."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        toolcell(prog_name="toolcell")
    except SystemExit as leaving:
        if leaving.code == INTERRUPTED:
            # An orderly exit would wait for a thread that is still compiling the runtime.
            os._exit(INTERRUPTED)
        # Spares the interpreter a last search for garbage among all that was imported.
        gc.freeze()
        raise
