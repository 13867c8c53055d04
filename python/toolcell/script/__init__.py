"""Reads a script before it runs. Nothing that keeps the host safe rests on this."""

from toolcell.script.model import Import, Reference, Script

__all__ = ["Import", "Reference", "Script"]
