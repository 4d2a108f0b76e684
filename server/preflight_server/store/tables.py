"""Declares the database's tables. Every change here needs a migration.

So does a change to the JSON in a column, unless it adds a field with a default. Many rows leave
defaults out, so a default cannot change either. The schema's revision versions that JSON too, and
no query looks inside it. A report is kept as it was sent, so `Report` must go on accepting
everything that it ever did.

Some tables have a clearer name in Python than in the database, where renaming needs a migration.
"""

from typing import Any

from sqlalchemy import Column, Index, MetaData, Table, column, false, true
from sqlalchemy.schema import SchemaItem
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, LargeBinary, String, Text

# SQLite names no constraint by itself, and a migration can alter only one that has a name.
metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

# Times are seconds since the epoch, by the server's clock. `stored_at` is on the uptime clock, so
# that neither a wrong date nor the age of a backup can make retention delete anything.

# A node's name. PostgreSQL would otherwise order names by the site's language.
Name = String(253).with_variant(String(253, collation="C"), "postgresql")

_IS_BENCHMARK = column("is_benchmark", Boolean) == true()
_IS_SHORT_LIVED = column("is_short_lived", Boolean) == true()


def _required(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **options)


def _flag(name: str, **options: Any) -> Column[Any]:
    return _required(name, Boolean, server_default=false(), **options)


def _table(name: str, *items: SchemaItem) -> Table:
    return Table(name, metadata, *items)


def _log(name: str, *items: SchemaItem) -> Table:
    """Declare a table whose rows are numbered by `position`, in order of arrival."""
    position = Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    return _table(name, position, *items)


def _periods(name: str, *items: SchemaItem) -> Table:
    """Declare a log of periods in the life of nodes. `stored_at` is set when a period ends."""
    node, began_at = _required("node", Name, index=True), _required("began_at", Double)
    ended = Column("ended_at", Double), Column("stored_at", Double, index=True)
    return _log(name, node, began_at, *ended, *items)


# Every accepted report and heartbeat, in order of arrival.
reports = _log(
    "reports",
    _required("id", String(36), unique=True),
    _required("node", Name),
    _required("received_at", Double),
    _required("stored_at", Double),
    _required("is_routine", Boolean),
    _required("is_benchmark", Boolean),  # it has measurements
    Column("base", BigInteger),  # of a routine report: the position of its base
    _required("body", LargeBinary),  # a compressed Report or Heartbeat; see `store.reports`
    _flag("is_heartbeat"),
    _flag("is_short_lived"),  # a heartbeat that goes when the history is thinned
    Index("reports_by_node", "node", "position"),
    Index("reports_by_age", "is_routine", "stored_at"),
    # Partial, so that they cost the other reports nothing.
    Index(
        "short_lived_by_age",
        "stored_at",
        sqlite_where=_IS_SHORT_LIVED,
        postgresql_where=_IS_SHORT_LIVED,
    ),
    Index(
        "benchmarks_by_node",
        "node",
        "stored_at",
        "position",
        sqlite_where=_IS_BENCHMARK,
        postgresql_where=_IS_BENCHMARK,
    ),
)

# Each node's base: the report that its next routine reports will be compressed against.
report_bases = _table(
    "bases",
    Column("node", Name, primary_key=True),
    _required("report", String(36)),
    _required("outline", String(32)),
)

# Each node's current evidence, so that no state has to be derived from its history.
nodes = _table(
    "nodes",
    Column("name", Name, primary_key=True),
    Column("last_report_at", Double),  # null if it has never reported
    _required("is_retired", Boolean, index=True),
    Column("configuration", String(32)),  # the same for nodes between which there is no drift
    # Separate from the evidence, which a fabric run would take seconds to parse under the lock.
    Column("fabric_faults", Text),  # a list of FabricFault
    _required("evidence", Text),  # Evidence
    _flag("in_slurm", index=True),  # the scheduler had it, when that was last read
    # A heartbeat that repeats this report changes only times, so it need not touch the evidence.
    Column("repeatable_report", String(36)),
    Column("seq", BigInteger),  # of that report, or of the last such heartbeat
    Column("heartbeat_at", Double),  # when that heartbeat came, on the uptime clock
    Column("benchmarked_at", Double),  # of its last benchmark that counts for coverage
)

# The latched fault of a GPU or NIC, by serial number, whichever node the part is in now.
part_faults = _table(
    "part_faults",
    Column("serial", String(256), primary_key=True),
    Column("is_simulated", Boolean, primary_key=True),
    _required("body", Text),  # a LatchedFault
)

# A group of parts that are compared with each other, by speed or by checksum.
cohorts = _table(
    "cohorts",
    Column("id", String(32), primary_key=True),
    _required("birth", String(32)),  # random; changes if the cohort is recreated
    _required("is_simulated", Boolean),
    _required("changes", BigInteger),  # how often a member has run or left
    _required("changes_judged", BigInteger),  # `changes` at the last analysis
    _required("last_removal", BigInteger),  # `changes` when a member last left
    _required("saves", BigInteger),  # counts saves of results, to detect a conflict
    Column("definition", Text),  # a Cohort; null for checksums
    Column("judgement", Text),  # the result of the last analysis, a CohortSummary
)

# One node's recent runs in one cohort. Workloads with the same purpose, such as one collective
# run by two engines, can stand in for each other.
members = _table(
    "members",
    Column("node", Name, primary_key=True),
    Column("cohort", String(32), primary_key=True),
    _required("workload", String(32)),
    _required("purpose", String(32)),
    _required("last_change", BigInteger),  # the cohort's `changes` at its last run
    _required("newest_at", Double),  # the time of its last run, on the uptime clock
    Column("gist", Text),  # the body summarised as one row; null for checksums
    _required("body", Text),  # see `member_encoding`
    Index("members_by_change", "cohort", "last_change", "node"),
)

# The baselines of parts that have left `members`, until they run again on any node.
baselines = _table(
    "baselines",
    Column("node", Name, primary_key=True),  # the node that it was last in
    Column("cohort", String(32), primary_key=True),
    Column("part", String(32), primary_key=True, index=True),  # a digest of its serial or slot
    _required("run_at", Double),
    _required("body", Text),  # a member with one part
)

# The parts that their cohort's last analysis found slow, or computing wrong results.
suspects = _table(
    "suspects",
    Column("cohort", String(32), primary_key=True),
    Column("node", Name, primary_key=True, index=True),
    Column("component", String(256), primary_key=True),
    _required("run_at", Double),  # only a later run ends a block
    _required("is_behind", Boolean),  # slower than peers, so `pick` takes it last
    _required("body", Text),  # a Straggler or a Mismatch
)

# Every accepted fabric run. The body comes last, so that SQLite can read a summary without it.
fabric_runs = _log(
    "fabric_runs",
    _required("id", String(36), unique=True),
    _required("stored_at", Double, index=True),
    _required("summary", Text),  # a FabricRunSummary
    _required("verdict", Text),  # a FabricVerdict
    _required("body", Text),  # a FabricRun
)

# The open alerts about switches and fabrics.
fabric_alerts = _table(
    "fabric_alerts",
    Column("position", Integer, primary_key=True, autoincrement=False),
    _required("raised_at", Double),
    _required("body", Text),  # a FabricAlert
)

# Each node's status: its state, verdict and drain state. The columns repeat the JSON, for queries.
node_statuses = _table(
    "services",
    Column("node", Name, primary_key=True),
    _required("is_open", Boolean, index=True),  # see `store.node_status`
    _required("is_counted", Boolean, index=True),  # against the drain budget
    Column("review_at", Double, index=True),  # when to derive it again, on the uptime clock
    _required("probation_until", Double),
    _required("state", String(16)),
    Column("heard_at", Double),  # the time of its last report, on the uptime clock
    Column("is_simulated", Boolean),  # null, like the assessment, until it is first derived
    Column("assessment", Text),  # a brief NodeVerdict; with `heard_at`, all that admission reads
    _required("body", Text),  # a NodeRecord
    _flag("is_taken"),  # by someone else's drain
    _flag("is_silent"),
)

# The audit log.
audit = _log(
    "audit",
    _required("time", Double),
    _required("kind", String(32)),
    Column("node", Name),
    _required("actor", String(256)),
    _required("message", Text),
    Column("action", String(16)),
    Index("audit_by_node", "node", "position"),
)

# The starts, ends and refusals of jobs, as the hooks reported them.
job_events = _log(
    "job_events",
    _required("node", Name),
    _required("job", String(20)),
    _required("event", String(16)),
    _required("time", Double),  # by the node's clock
    _required("received_at", Double),
    _required("stored_at", Double, index=True),
    _required("body", Text),  # a JobEvent
    Index("job_events_by_job", "job", "node"),
    Index("job_events_by_node", "node", "position"),
)

# The history of faults. `stored_at` is set when a fault ends.
faults = _log(
    "faults",
    _required("node", Name, index=True),
    _required("check", String(80)),
    _required("component", String(256)),
    Column("serial", String(256)),
    _required("began_at", Double, index=True),
    Column("ended_at", Double),
    Column("stored_at", Double, index=True),
    Column("excuse", String(16)),  # why it does not count against the node
    _required("simulated", Boolean),
    _required("why", Text),
    Column("boot_id", String(256)),  # in which it began
)

# The snapshots that agents took at faults. The archive comes last, so that SQLite can skip it.
snapshots = _log(
    "snapshots",
    _required("node", Name),
    _required("id", String(36)),
    _required("stored_at", Double),
    _required("size", Integer),
    _required("info", Text),  # a StoredSnapshot
    _required("archive", LargeBinary),  # as the node sent it
    Index("snapshots_by_node", "node", "id", unique=True),
    Index("snapshots_by_age", "stored_at", "size"),  # it also gives their total size quickly
)

# Exposure: each period in which a node could have been seen to fail. An open one runs up to the
# node's last report.
exposure_periods = _periods("watches")

# Part history: each period in which a node listed a serial number at one address.
part_periods = _periods(
    "stays",
    _required("component", String(256)),
    _required("address", String(256)),
    _required("serial", String(256), index=True),
    _required("is_replaced", Boolean),
)

# Records of which there is one each, such as the drain budget. The name decides the model.
singletons = _table(
    "notes",
    Column("name", String(32), primary_key=True),
    _required("body", Text),
)

# The nodes that hold a benchmark slot now. The time is on the uptime clock.
bench_slots = _table(
    "bench_slots",
    Column("node", Name, primary_key=True),
    _required("expires_at", Double),
)

# Bearer tokens, by digest.
tokens = _table(
    "tokens",
    Column("digest", String(64), primary_key=True),
    _required("id", String(8), unique=True),  # the start of the digest
    _required("role", String(16)),
    Column("name", String(64)),
    Column("nodes", Text),
    _required("created_at", Double),
)

# The dashboard's sessions, by the digest of their secret.
sessions = _table(
    "sessions",
    Column("digest", String(64), primary_key=True),
    _required("token", String(64)),  # the digest of the token that signed in
    _required("ends_at", Double),
)

# One row: the uptime clock, which runs only while a server does.
uptime = _table(
    "uptime",
    Column("id", Integer, primary_key=True, autoincrement=False),
    _required("beat_at", Double),
    _required("seconds_up", Double),
)
