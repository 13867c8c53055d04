"""Read HTTP's Retry-After header, from MCP servers and from the model server."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

# The statuses with which a server asks its client to come back later.
BUSY = (429, 503)


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def read_retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks its client to wait. None if it gives no valid wait."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        return float(text)
    if (until := _date(text)) is None:
        return None
    # The server's clock may differ from ours.
    now = _date(headers.get("Date", "")) or datetime.now(UTC)
    return max((until - now).total_seconds(), 0.0)
