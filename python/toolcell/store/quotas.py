"""Quotas over a sliding window."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select

from toolcell.policy import Quota
from toolcell.store.database import now, upsert
from toolcell.store.errors import QuotaExceeded
from toolcell.store.rows import tag
from toolcell.store.tables import quota_uses, quotas


def use(connection: Connection, tenant: str, policy: str, wanted: Sequence[Quota]) -> None:
    """Count one call under each quota. Raises QuotaExceeded.

    Uses are numbered, and use N may happen once use N - count has left the window. That is exact
    at every instant, and costs one look-up however large the quota is.
    """
    # Always in the same order, so that two transactions never wait for each other.
    for label, quota in sorted({quota.name: quota for quota in wanted}.items()):
        name = f"{tenant} {policy} {tag(label)}"
        counter = upsert(connection, quotas).values(name=name, used=1)
        counter = counter.on_conflict_do_update(
            index_elements=["name"], set_={"used": quotas.c.used + 1}
        )
        number = connection.execute(counter.returning(quotas.c.used)).scalar_one()
        moment, window = now(connection), round(quota.seconds * 1000)
        if number > quota.count:
            oldest = connection.scalar(
                select(quota_uses.c.used_at).where(
                    quota_uses.c.name == name, quota_uses.c.number == number - quota.count
                )
            )
            if quota.count < 1 or (oldest is not None and oldest >= moment - window):
                raise QuotaExceeded(quota)
        row = {"name": name, "number": number, "used_at": moment, "expires_at": moment + window}
        connection.execute(insert(quota_uses), row)
