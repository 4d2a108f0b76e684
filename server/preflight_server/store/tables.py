"""Declares the database's tables. Every change here needs a migration.

So does a change to the JSON in a column, unless it adds a field with a default. Many rows leave
defaults out, so a default cannot change either. The schema's revision versions that JSON too, and
no query looks inside it. A report is kept as it was sent, so `Report` must go on accepting
everything that it ever did.

Some tables have a clearer name in Python than in the database, where renaming needs a migration.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    column,
    false,
    true,
)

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

# Every accepted report, in order of arrival.
reports = Table(
    "reports",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String(36), nullable=False, unique=True),
    Column("node", Name, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("stored_at", Double, nullable=False),
    Column("is_routine", Boolean, nullable=False),
    Column("is_benchmark", Boolean, nullable=False),  # it has measurements, and was not imported
    Column("base", BigInteger),  # of a routine report: the position of its base
    Column("body", LargeBinary, nullable=False),  # a compressed Report; see `store.reports`
    Index("reports_by_node", "node", "position"),
    Index("reports_by_age", "is_routine", "stored_at"),
    # Partial, so that it costs the other reports nothing.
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
report_bases = Table(
    "bases",
    metadata,
    Column("node", Name, primary_key=True),
    Column("report", String(36), nullable=False),
    Column("outline", String(32), nullable=False),
)

# Each node's current evidence, so that no state has to be derived from its history.
nodes = Table(
    "nodes",
    metadata,
    Column("name", Name, primary_key=True),
    Column("last_report_at", Double),  # null if it has never reported
    Column("is_retired", Boolean, nullable=False, index=True),
    Column("configuration", String(32)),  # the same for nodes between which there is no drift
    # Separate from the evidence, which a fabric run would take seconds to parse under the lock.
    Column("fabric_faults", Text),  # a list of FabricFault
    Column("evidence", Text, nullable=False),  # Evidence
    Column("in_slurm", Boolean, nullable=False, server_default=false()),  # when it was last read
)

# The latched fault of a GPU or NIC, by serial number, whichever node the part is in now.
part_faults = Table(
    "part_faults",
    metadata,
    Column("serial", String(256), primary_key=True),
    Column("is_simulated", Boolean, primary_key=True),
    Column("body", Text, nullable=False),  # a Latch
)

# A group of parts that are compared with each other, by speed or by checksum.
cohorts = Table(
    "cohorts",
    metadata,
    Column("id", String(32), primary_key=True),
    Column("birth", String(32), nullable=False),  # random; changes if the cohort is recreated
    Column("is_simulated", Boolean, nullable=False),
    Column("changes", BigInteger, nullable=False),  # how often a member has run or left
    Column("changes_judged", BigInteger, nullable=False),  # `changes` at the last analysis
    Column("last_removal", BigInteger, nullable=False),  # `changes` when a member last left
    Column("saves", BigInteger, nullable=False),  # counts saves of results, to detect a conflict
    Column("definition", Text),  # a Cohort; null for checksums
    Column("judgement", Text),  # the result of the last analysis, a Summary
)

# One node's recent runs in one cohort. Workloads with the same purpose, such as one collective
# run by two engines, can stand in for each other.
members = Table(
    "members",
    metadata,
    Column("node", Name, primary_key=True),
    Column("cohort", String(32), primary_key=True),
    Column("workload", String(32), nullable=False),
    Column("purpose", String(32), nullable=False),
    Column("last_change", BigInteger, nullable=False),  # the cohort's `changes` at its last run
    Column("newest_at", Double, nullable=False),  # the time of its last run, on the uptime clock
    Column("gist", Text),  # the body summarised as one row; null for checksums
    Column("body", Text, nullable=False),  # see `member_encoding`
    Index("members_by_change", "cohort", "last_change", "node"),
)

# The baselines of parts that have left `members`, until they run again on any node.
baselines = Table(
    "baselines",
    metadata,
    Column("node", Name, primary_key=True),  # the node that it was last in
    Column("cohort", String(32), primary_key=True),
    Column("part", String(32), primary_key=True, index=True),  # a digest of its serial or slot
    Column("run_at", Double, nullable=False),
    Column("body", Text, nullable=False),  # a member with one part
)

# The parts that their cohort's last analysis found slow, or computing wrong results.
suspects = Table(
    "suspects",
    metadata,
    Column("cohort", String(32), primary_key=True),
    Column("node", Name, primary_key=True, index=True),
    Column("component", String(256), primary_key=True),
    Column("run_at", Double, nullable=False),  # only a later run ends a block
    Column("is_behind", Boolean, nullable=False),  # slower than peers, so `pick` takes it last
    Column("body", Text, nullable=False),  # a Straggler or a Mismatch
)

# Every accepted fabric run. The body comes last, so that SQLite can read a summary without it.
fabric_runs = Table(
    "fabric_runs",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String(36), nullable=False, unique=True),
    Column("stored_at", Double, nullable=False, index=True),
    Column("summary", Text, nullable=False),  # a FabricRunSummary
    Column("verdict", Text, nullable=False),  # a Verdict
    Column("body", Text, nullable=False),  # a FabricRun
)

# The open alerts about switches and fabrics.
fabric_alerts = Table(
    "fabric_alerts",
    metadata,
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("raised_at", Double, nullable=False),
    Column("body", Text, nullable=False),  # a FabricAlert
)

# Each node's status: its state, verdict and drain state. The columns repeat the JSON, for queries.
node_statuses = Table(
    "services",
    metadata,
    Column("node", Name, primary_key=True),
    Column("is_open", Boolean, nullable=False, index=True),  # see `store.node_status`
    Column("is_counted", Boolean, nullable=False, index=True),  # against the drain budget
    Column("review_at", Double, index=True),  # when to derive it again, on the uptime clock
    Column("probation_until", Double, nullable=False),
    Column("state", String(16), nullable=False),
    Column("heard_at", Double),  # the time of its last report, on the uptime clock
    Column("is_simulated", Boolean),  # null, like the assessment, until it is first derived
    Column("assessment", Text),  # a brief Verdict; with `heard_at`, all that admission reads
    Column("body", Text, nullable=False),  # a NodeRecord
    Column("is_taken", Boolean, nullable=False, server_default=false()),  # by someone else's drain
)

# The audit log.
audit = Table(
    "audit",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False),
    Column("kind", String(32), nullable=False),
    Column("node", Name),
    Column("actor", String(256), nullable=False),
    Column("message", Text, nullable=False),
    Index("audit_by_node", "node", "position"),
)

# The starts, ends and refusals of jobs, as the hooks reported them.
job_events = Table(
    "job_events",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Name, nullable=False),
    Column("job", String(20), nullable=False),
    Column("event", String(16), nullable=False),
    Column("time", Double, nullable=False),  # by the node's clock
    Column("received_at", Double, nullable=False),
    Column("stored_at", Double, nullable=False, index=True),
    Column("body", Text, nullable=False),  # a JobEvent
    Index("job_events_by_job", "job", "node"),
    Index("job_events_by_node", "node", "position"),
)

# The history of faults. Here and in the next two tables, `stored_at` is set when a row ends.
faults = Table(
    "faults",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Name, nullable=False, index=True),
    Column("check", String(80), nullable=False),
    Column("component", String(256), nullable=False),
    Column("serial", String(256)),
    Column("began_at", Double, nullable=False, index=True),
    Column("ended_at", Double),
    Column("stored_at", Double, index=True),
    Column("excuse", String(16)),  # why it does not count against the node
    Column("simulated", Boolean, nullable=False),
    Column("why", Text, nullable=False),
)

# Exposure: each period in which a node could have been seen to fail.
exposure_periods = Table(
    "watches",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Name, nullable=False, index=True),
    Column("began_at", Double, nullable=False),
    Column("ended_at", Double),  # null while it runs up to the node's last report
    Column("stored_at", Double, index=True),
)

# Part history: each period in which a node listed a serial number at one address.
part_periods = Table(
    "stays",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Name, nullable=False, index=True),
    Column("component", String(256), nullable=False),
    Column("address", String(256), nullable=False),
    Column("serial", String(256), nullable=False, index=True),
    Column("is_replaced", Boolean, nullable=False),
    Column("began_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("stored_at", Double, index=True),
)

# Records of which there is one each, such as the drain budget. The name decides the model.
singletons = Table(
    "notes",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("body", Text, nullable=False),
)

# The nodes that hold a benchmark slot now. The time is on the uptime clock.
bench_slots = Table(
    "bench_slots",
    metadata,
    Column("node", Name, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

# Bearer tokens, by digest.
tokens = Table(
    "tokens",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("id", String(8), nullable=False, unique=True),  # the start of the digest
    Column("role", String(16), nullable=False),
    Column("name", String(64)),
    Column("nodes", Text),
    Column("created_at", Double, nullable=False),
)

# The dashboard's sessions, by the digest of their secret.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("token", String(64), nullable=False),  # the digest of the token that signed in
    Column("ends_at", Double, nullable=False),
)

# One row: the uptime clock, which runs only while a server does.
uptime = Table(
    "uptime",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("beat_at", Double, nullable=False),
    Column("seconds_up", Double, nullable=False),
)
