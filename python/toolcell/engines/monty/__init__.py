"""Runs scripts on Monty, a subset of Python that needs no build."""

from toolcell.engines.monty.engine import MontyEngine
from toolcell.engines.monty.fuel import FUEL_PER_SECOND

__all__ = ["FUEL_PER_SECOND", "MontyEngine"]
