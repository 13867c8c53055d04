"""What every interface calls: it checks a request, runs the script, and stores the record."""

from toolcell.runs.run import Run
from toolcell.service.cell import Toolcell
from toolcell.service.rendering import render
from toolcell.service.settings import Settings

__all__ = ["Run", "Settings", "Toolcell", "render"]
