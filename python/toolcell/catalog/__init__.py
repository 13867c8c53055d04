"""The tools that a policy offers: their Python names, their arguments and their reference."""

from toolcell.catalog.catalog import Catalog, NoSuchTool
from toolcell.catalog.paging import PagingError
from toolcell.catalog.schemas import BadSchema
from toolcell.catalog.tool import BadArguments, Entry, Tool

__all__ = ["BadArguments", "BadSchema", "Catalog", "Entry", "NoSuchTool", "PagingError", "Tool"]
