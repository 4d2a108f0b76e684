"""Ties baselines to serial numbers, and keeps each block until a later run ends it."""

import base64
import hashlib
import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

NAME = sa.String(253).with_variant(sa.String(253, collation="C"), "postgresql")
MIN_STEP = 0.01
SERIAL = re.compile(r"[0-9A-Za-z][0-9A-Za-z:._-]{5,63}")
BLANK = re.compile(r"(.)\1*|0?1234567890?(abcdef)?|0[02]0000fffe000000")
# Positions in a part's row, as the first release had it.
AT, SPEED, PREVIOUS_SPEED, PREVIOUS_AT_BEST, FIRST, BASELINE = 0, 1, 5, 6, 8, 12

Json = Mapping[str, Any]


def upgrade() -> None:
    op.create_table(
        "baselines",
        sa.Column("node", NAME, primary_key=True),
        sa.Column("cohort", sa.String(32), primary_key=True),
        sa.Column("part", sa.String(32), primary_key=True, index=True),
        sa.Column("run_at", sa.Double, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.drop_index("ix_cohorts_witnesses_before", "cohorts")
    op.drop_index("ix_cohorts_purpose", "cohorts")
    with op.batch_alter_table("cohorts") as table:
        table.drop_column("witnesses_before")
        table.drop_column("purpose")
    with op.batch_alter_table("members") as table:
        table.drop_column("oldest_at")
    with op.batch_alter_table("suspects") as table:
        table.add_column(sa.Column("run_at", sa.Double))
        table.add_column(sa.Column("is_behind", sa.Boolean))

    listed = _run("SELECT id, definition FROM cohorts").all()
    cohorts = {cohort: json.loads(definition or "{}") for cohort, definition in listed}
    for node in _run("SELECT DISTINCT node FROM members").scalars().all():
        _convert_node(node, cohorts)
    _run("DELETE FROM suspects WHERE run_at IS NULL")  # of no part on file, so it cannot end
    with op.batch_alter_table("suspects") as table:
        table.alter_column("run_at", nullable=False)
        table.alter_column("is_behind", nullable=False)


def _run(statement: str, **values: object) -> sa.CursorResult[Any]:
    return op.get_bind().execute(sa.text(statement), values)


def _convert_node(node: str, cohorts: Mapping[str, Json]) -> None:
    evidence = _run("SELECT evidence FROM nodes WHERE name = :node", node=node).scalar()
    inventory = json.loads(evidence or "{}").get("inventory") or {}
    suspects = _run("SELECT cohort, body FROM suspects WHERE node = :node", node=node).all()
    for member in _run("SELECT * FROM members WHERE node = :node", node=node).all():
        cohort, key = cohorts.get(member.cohort, {}), {"node": node, "cohort": member.cohort}
        _, listed, versions, encoded = member.body.split("\t")
        components, (now, at_first) = json.loads(listed), json.loads(versions)
        rows = _decode(encoded, len(components))
        serials = [_serial_of(component, inventory) for component in components]
        found = [json.loads(body) for its, body in suspects if its == member.cohort]
        software: Sequence[Json] = now, {}, {}, {}
        if cohort:
            # The first release knew only the versions of the first run and of the last.
            changed = {name: new for name, new in now.items() if at_first.get(name, new) != new}
            step = _step(rows, found) if changed else math.nan
            moved = changed if step != 0 else {}
            software = now, at_first if changed else {}, moved, moved if step < 0 else {}
            rows = [_convert_row(row, step) for row in rows]
        fields = node, listed, json.dumps(software, separators=(",", ":")), _encode(rows)
        _run(
            "UPDATE members SET body = :body, gist = :gist, purpose = :purpose "
            "WHERE node = :node AND cohort = :cohort",
            body="\t".join([*fields, json.dumps(serials if any(serials) else [])]),
            gist=member.gist and f"{member.gist}\t[]",
            purpose=_purpose(cohort) or member.purpose,
            **key,
        )
        for suspect in (each for each in found if each["component"] in components):
            place = components.index(suspect["component"])
            suspect["serial"] = serials[place]
            if cohort:
                suspect |= {"blocks": suspect["confirmed"], "sustained": _is_sustained(cohort)}
            _run(
                "UPDATE suspects SET body = :body, run_at = :run_at, is_behind = :is_behind "
                "WHERE node = :node AND cohort = :cohort AND component = :component",
                body=json.dumps(suspect),
                run_at=rows[place][AT],
                is_behind=suspect.get("reference") == "peers",
                component=suspect["component"],
                **key,
            )


def _step(rows: Sequence[Sequence[float]], suspects: Sequence[Json]) -> float:
    """Put a node's change of speed down to its new versions, leaving out its suspects' losses."""
    if len(suspects) >= len(rows) / 2:
        return 0
    step = median(row[SPEED] - row[BASELINE] for row in rows)
    return step if abs(step) >= MIN_STEP else 0


def _convert_row(row: Sequence[float], last_step: float) -> list[float]:
    step = 0 if math.isnan(last_step) else last_step
    runs = [*row[:4], row[PREVIOUS_SPEED], row[PREVIOUS_AT_BEST]]
    past = [speed + step for speed in (*row[FIRST : FIRST + 3], row[BASELINE])]
    return [*runs, *past, max(-step, 0), 0, math.nan, step, last_step]


def _purpose(cohort: Json) -> str | None:
    """Give a run on CPUs a purpose of its own, so that it cannot end a GPU's block."""
    if cohort.get("backend") not in ("cpu", "gloo"):
        return None
    purpose = [cohort["metric"], _is_sustained(cohort), cohort["simulated"], "cpu"]
    return hashlib.sha256(json.dumps(purpose).encode()).hexdigest()[:32]


def _is_sustained(cohort: Json) -> bool:
    return bool(cohort["params"].get("level") == "sustained")


def _serial_of(component: str, inventory: Json) -> str | None:
    serials = {gpu["pci"]: gpu.get("serial") for gpu in inventory.get("gpus", ())}
    names = list(serials) if component == "node" else component.split(">")
    for nic in inventory.get("nics", ()):
        serials |= {name: nic.get("serial") for name in (nic["name"], nic.get("pci")) if name}
    found = [serials.get(name) or serials.get(name.rpartition(":")[0]) or "" for name in names]
    return "+".join(sorted(found)) if found and all(map(_is_real, found)) else None


def _is_real(serial: str) -> bool:
    bare = re.sub(r"^0x|[:._-]", "", serial.lower())
    return bool(SERIAL.fullmatch(serial) and re.search(r"\d", bare) and not BLANK.fullmatch(bare))


def _decode(encoded: str, count: int) -> list[list[float]]:
    data = base64.b64decode(encoded)
    return [list(row) for row in struct.iter_unpack(f"<{len(data) // 8 // count}d", data)]


def _encode(rows: Sequence[Sequence[float]]) -> str:
    return base64.b64encode(b"".join(struct.pack(f"<{len(row)}d", *row) for row in rows)).decode()
