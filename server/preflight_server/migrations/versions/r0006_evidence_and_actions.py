"""Adds snapshots, the boot in which each fault began, and the action of each audit entry."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

POSITION = sa.BigInteger().with_variant(sa.Integer, "sqlite")
NAME = sa.String(253).with_variant(sa.String(253, collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("audit", sa.Column("action", sa.String(16)))
    op.add_column("faults", sa.Column("boot_id", sa.String(256)))
    op.create_table(
        "snapshots",
        sa.Column("position", POSITION, primary_key=True),
        sa.Column("node", NAME, nullable=False),
        sa.Column("id", sa.String(36), nullable=False),
        sa.Column("stored_at", sa.Double, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("info", sa.Text, nullable=False),
        sa.Column("archive", sa.LargeBinary, nullable=False),
        sa.Index("snapshots_by_node", "node", "id", unique=True),
        sa.Index("snapshots_by_age", "stored_at", "size"),
    )
