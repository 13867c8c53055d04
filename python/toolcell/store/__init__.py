"""Records, approvals, quotas and the mutation log, in SQLite or PostgreSQL."""

from toolcell.policy import Quota
from toolcell.store.errors import (
    Conflict,
    LeaseLost,
    NotApproved,
    QuotaExceeded,
    StoreError,
    Unavailable,
)
from toolcell.store.leases import Lease
from toolcell.store.reading import ANY
from toolcell.store.store import Store

__all__ = [
    "ANY",
    "Conflict",
    "Lease",
    "LeaseLost",
    "NotApproved",
    "Quota",
    "QuotaExceeded",
    "Store",
    "StoreError",
    "Unavailable",
]
