"""Stores each node's problems and drain state in their present form.

Verdicts are left empty here. The server derives them from the evidence when it starts.
"""

import json
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

Json = dict[str, Any]

HOLDS = {"boot": "booting", "liveness": "after a job", "retest": "for a retest"}
OBSTACLES = {
    "observe mode": "observing",
    "the drain budget has tripped": "tripped",
    "the drain budget has no room for a hold": "no-room",
    "its kill switch is set": "switched-off",
    "it is on trial in a reservation": "maintenance",
    "Slurm has no such node": "not-in-slurm",
}


def upgrade() -> None:
    op.add_column(
        "nodes", sa.Column("in_slurm", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column(
        "services", sa.Column("is_taken", sa.Boolean, nullable=False, server_default=sa.false())
    )
    with op.batch_alter_table("services") as services:
        services.drop_column("has_drain")
    op.create_table(
        "part_faults",
        sa.Column("serial", sa.String(256), primary_key=True),
        sa.Column("is_simulated", sa.Boolean, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    _rewrite("nodes", "name", "evidence", _evidence)
    _rewrite("services", "node", "body", _record)
    op.execute("UPDATE services SET assessment = NULL")
    op.execute("DELETE FROM notes WHERE name = 'slurm nodes'")  # now the column `in_slurm`


def _rewrite(table: str, key: str, column: str, convert: Callable[[Json], Json]) -> None:
    connection = op.get_bind()
    update = sa.text(f"UPDATE {table} SET {column} = :body WHERE {key} = :name")
    for name, body in connection.execute(sa.text(f"SELECT {key}, {column} FROM {table}")).all():
        converted = json.dumps(convert(json.loads(body)), separators=(",", ":"))
        connection.execute(update, {"name": name, "body": converted})


def _evidence(old: Json) -> Json:
    if overrides := old.pop("word", None):
        block = overrides.pop("block", None)
        old["overrides"] = overrides | {"blocks": [block] if block else []}
    if "vouched_for" in old.get("events", {}):
        old["events"]["cleared_by_test"] = old["events"].pop("vouched_for")
    return old


def _record(old: Json) -> Json:
    faults = (each for each in old.get("concerns", ()) if each["kind"] == "fault")
    failing = {fault["check"] for fault in faults}
    state = _only(old, "probation_until", "relapses", "no_retest_until")
    state["maintenance_until"] = old.get("trial_until", 0)
    state["failures"] = {
        check: {"times": times, "is_failing": check in failing}
        for check, times in old.get("onsets", {}).items()
    }
    if withheld := old.get("withheld"):
        state["obstacle"] = OBSTACLES.get(withheld, "not-ours")
        state["taken"] = "" if withheld in OBSTACLES else withheld
    if drain := old.get("drain"):
        state |= {"drain": _drain(drain)} | _only(drain, "is_released")
    assessment = {"reported_at": old.get("heard_at")}
    kept = _only(old, "state", "has_fault", "is_watched", "serials")
    return kept | {"assessment": assessment, "drain_state": state}


def _drain(old: Json) -> Json:
    cause = old["concern"]
    start = f"pf:held {HOLDS[cause['kind']]}: " if cause["kind"] in HOLDS else "pf:"
    reason = " ".join((start + cause["why"].replace('"', "'")).split())
    return {
        **_only(cause, "kind", "check", "component"),
        **_only(old, "since", "is_counted", "is_in_slurm", "is_adopted", "idle_since"),
        "reason": reason if len(reason) <= 200 else f"{reason[:197]}...",
        "required": old.get("proofs", []),
        "benchmarked_at": old.get("passed_at", 0),
    }


def _only(record: Json, *keys: str) -> Json:
    return {key: record[key] for key in keys if key in record}
