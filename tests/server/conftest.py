"""Runs every server test on both SQLite and PostgreSQL."""

import pytest


@pytest.fixture(autouse=True)
def _on_both_databases(db):
    pass
