"""What every face calls: authorise, prepare the script, run it, bound the output, record."""

from toolcell.service.cell import Toolcell
from toolcell.service.rendering import render
from toolcell.service.settings import Settings

__all__ = ["Settings", "Toolcell", "render"]
