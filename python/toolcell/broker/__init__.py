"""The one door between a script and the world: it decides, counts, journals and sends."""

from toolcell.broker.errand import Errand, Tenure
from toolcell.broker.host import RunHost
from toolcell.broker.journal import Entry, Journal, Program
from toolcell.broker.ledger import over_limit

__all__ = ["Entry", "Errand", "Journal", "Program", "RunHost", "Tenure", "over_limit"]
