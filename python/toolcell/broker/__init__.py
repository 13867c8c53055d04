"""Every call from a script passes here, to be decided, counted, journaled and sent."""

from toolcell.broker.budget import over_limit
from toolcell.broker.host import RunHost

__all__ = ["RunHost", "over_limit"]
