"""Alembic's entry point. The caller holds the transaction and the lock."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
