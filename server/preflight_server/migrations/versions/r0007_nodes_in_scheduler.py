"""Adds an index of the nodes that the scheduler has, which every reading of the budget uses."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_index("ix_nodes_in_slurm", "nodes", ["in_slurm"])
