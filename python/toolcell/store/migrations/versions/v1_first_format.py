"""The first format."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Text, false, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "toolcell_runs",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("subject", Text, nullable=False),
        Column("policy", Text, nullable=False),
        Column("session", Text, nullable=False),
        Column("mode", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("writes", Integer, nullable=False),
        Column("deadline", BigInteger),
        Column("ended_at", BigInteger),
        Column("holder", Text),
        Column("cancelled", Boolean, nullable=False, server_default=false()),
        Column("idempotency_key", Text),
        Column("request_digest", Text),
        Column("applied_by", Text),
        Column("summary", Text, nullable=False),
        Column("body", Text, nullable=False),
        Index("toolcell_runs_tenant", "tenant", "id"),
        Index("toolcell_runs_status", "tenant", "status", "id"),
        Index("toolcell_runs_subject", "tenant", "subject", "id"),
        Index("toolcell_runs_ended", "ended_at"),
        Index(
            "toolcell_runs_deadline",
            "deadline",
            sqlite_where=text("deadline IS NOT NULL"),
            postgresql_where=text("deadline IS NOT NULL"),
        ),
        Index(
            "toolcell_runs_key",
            "tenant",
            "idempotency_key",
            unique=True,
            sqlite_where=text("idempotency_key IS NOT NULL"),
            postgresql_where=text("idempotency_key IS NOT NULL"),
        ),
    )
    op.create_table(
        "toolcell_states",
        Column("run_id", Text, primary_key=True),
        Column("part", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
    op.create_table(
        "toolcell_writes",
        Column("run_id", Text, primary_key=True),
        Column("call_id", Text, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("attempt", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("sent_at", BigInteger, nullable=False),
        Column("settled_at", BigInteger),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "toolcell_approvals",
        Column("run_id", Text, primary_key=True),
        Column("call_id", Text, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("digest", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "toolcell_quotas",
        Column("name", Text, primary_key=True),
        Column("used", BigInteger, nullable=False),
    )
    op.create_table(
        "toolcell_quota_uses",
        Column("name", Text, primary_key=True),
        Column("number", BigInteger, primary_key=True),
        Column("used_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger, nullable=False),
        Index("toolcell_quota_uses_expiry", "expires_at"),
    )
    op.create_table(
        "toolcell_notes",
        Column("topic", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("digest", Text, primary_key=True),
        Column("expires_at", BigInteger, nullable=False),
        Column("value", LargeBinary, nullable=False),
        Index("toolcell_notes_expiry", "expires_at"),
    )
