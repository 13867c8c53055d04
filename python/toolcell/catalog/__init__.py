"""The tools that a policy offers: their Python names, their arguments and their reference."""

from toolcell.catalog.catalog import Catalog
from toolcell.catalog.errors import BadArguments, BadSchema, NoSuchTool, PagingError
from toolcell.catalog.tool import Entry, Tool

__all__ = ["BadArguments", "BadSchema", "Catalog", "Entry", "NoSuchTool", "PagingError", "Tool"]
