"""Adds the time of each node's last benchmark, and fills it in from the stored reports."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("nodes", sa.Column("benchmarked_at", sa.Double))
    op.execute(
        "UPDATE nodes SET benchmarked_at = (SELECT max(received_at) FROM reports "
        "WHERE reports.node = nodes.name AND is_benchmark = true)"
    )
