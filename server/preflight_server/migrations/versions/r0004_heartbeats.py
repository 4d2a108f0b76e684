"""Adds what heartbeats need. No row changes, and each node's next report fills in its columns."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for table, flag in (
        ("reports", "is_heartbeat"),
        ("reports", "is_short_lived"),
        ("services", "is_silent"),
    ):
        op.add_column(table, sa.Column(flag, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("nodes", sa.Column("repeatable_report", sa.String(36)))
    op.add_column("nodes", sa.Column("seq", sa.BigInteger))
    op.add_column("nodes", sa.Column("heartbeat_at", sa.Double))
    where = sa.column("is_short_lived", sa.Boolean) == sa.true()
    op.create_index(
        "short_lived_by_age", "reports", ["stored_at"], sqlite_where=where, postgresql_where=where
    )
