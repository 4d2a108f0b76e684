"""The tables as they are today. Every change here needs a migration.

So does a change to the JSON in a column, unless it adds a field with a default. Many rows leave
defaults out, so a default cannot change either. The database's revision is the version of all of
it, and no query looks inside it. A report is kept as it was sent, so `Report` must go on accepting
all that it ever did.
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

reports = Table(
    "reports",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("id", String(36), nullable=False, unique=True),
    Column("node", Name, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("stored_at", Double, nullable=False),
    Column("is_routine", Boolean, nullable=False),
    Column("is_benchmark", Boolean, nullable=False),  # it has measurements, and is no imported log
    Column("base", BigInteger),  # the position of the report that a routine one is packed against
    Column("body", LargeBinary, nullable=False),  # a Report; see `packing`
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

# The report that each node's next routine ones will be packed against.
bases = Table(
    "bases",
    metadata,
    Column("node", Name, primary_key=True),
    Column("report", String(36), nullable=False),
    Column("outline", String(32), nullable=False),
)

# Current evidence, so that no state is derived from history.
nodes = Table(
    "nodes",
    metadata,
    Column("name", Name, primary_key=True),
    Column("last_report_at", Double),  # null if it has never reported
    Column("is_retired", Boolean, nullable=False, index=True),
    Column("configuration", String(32)),  # the same for nodes between which there is no drift
    # Apart from the rest, which a fabric run would take seconds to read under the write lock.
    Column("fabric_faults", Text),  # a list of FabricFault
    Column("evidence", Text, nullable=False),  # Evidence
    Column("in_slurm", Boolean, nullable=False, server_default=false()),  # when it was last read
)

# The event that a GPU or NIC has latched, wherever it is now.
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
    Column("birth", String(32), nullable=False),  # differs if it was emptied and began again
    Column("is_simulated", Boolean, nullable=False),
    Column("changes", BigInteger, nullable=False),  # how often a member has run or left
    Column("changes_judged", BigInteger, nullable=False),
    Column("last_removal", BigInteger, nullable=False),  # the change by which a member last left
    Column("saves", BigInteger, nullable=False),  # of its judgement, or a part of it
    Column("definition", Text),  # a Cohort; null for checksums
    Column("judgement", Text),  # a Summary
)

# What is remembered of one node's runs in one cohort. Workloads with the same purpose, such as
# one collective by two engines, can answer for each other.
members = Table(
    "members",
    metadata,
    Column("node", Name, primary_key=True),
    Column("cohort", String(32), primary_key=True),
    Column("workload", String(32), nullable=False),
    Column("purpose", String(32), nullable=False),
    Column("last_change", BigInteger, nullable=False),  # by its cohort's count
    Column("newest_at", Double, nullable=False),  # of its parts' latest runs
    Column("gist", Text),  # like the body, but one row for the node; null for checksums
    Column("body", Text, nullable=False),  # see `member_text`
    Index("members_by_change", "cohort", "last_change", "node"),
)

# The past of parts that have left `members`, until they run again on any node.
baselines = Table(
    "baselines",
    metadata,
    Column("node", Name, primary_key=True),  # that it was last in
    Column("cohort", String(32), primary_key=True),
    Column("part", String(32), primary_key=True, index=True),  # a digest of its serial or place
    Column("run_at", Double, nullable=False),
    Column("body", Text, nullable=False),  # a member with one part
)

# The members that their cohort's last judgement found at fault.
suspects = Table(
    "suspects",
    metadata,
    Column("cohort", String(32), primary_key=True),
    Column("node", Name, primary_key=True, index=True),
    Column("component", String(256), primary_key=True),
    Column("run_at", Double, nullable=False),  # only a later run ends a block
    Column("is_behind", Boolean, nullable=False),  # its peers, for which `pick` takes it last
    Column("body", Text, nullable=False),  # a Straggler or a Mismatch
)

# The run comes last, so that SQLite reads a summary without walking through it.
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

fabric_alerts = Table(
    "fabric_alerts",
    metadata,
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("raised_at", Double, nullable=False),
    Column("body", Text, nullable=False),  # a FabricAlert
)

# Each node's verdict and drain state. The columns repeat the JSON, for queries.
services = Table(
    "services",
    metadata,
    Column("node", Name, primary_key=True),
    Column("is_open", Boolean, nullable=False, index=True),
    Column("is_counted", Boolean, nullable=False, index=True),
    Column("review_at", Double, index=True),  # on the uptime clock
    Column("probation_until", Double, nullable=False),
    Column("state", String(16), nullable=False),
    Column("heard_at", Double),  # on the uptime clock
    Column("is_simulated", Boolean),  # null, like the assessment, until it is first reviewed
    Column("assessment", Text),  # a brief Verdict; with `heard_at`, all that admission reads
    Column("body", Text, nullable=False),  # a NodeRecord
    Column("is_taken", Boolean, nullable=False, server_default=false()),
)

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

# A fault's `stored_at`, like a watch's and a stay's, is set when it ends.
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
    Column("excuse", String(16)),
    Column("simulated", Boolean, nullable=False),
    Column("why", Text, nullable=False),
)

# A stretch of time in which a node could have been seen to fail.
watches = Table(
    "watches",
    metadata,
    Column("position", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("node", Name, nullable=False, index=True),
    Column("began_at", Double, nullable=False),
    Column("ended_at", Double),  # null while it runs up to the node's last report
    Column("stored_at", Double, index=True),
)

# A stretch of time in which a node listed a serial number at one address.
stays = Table(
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

# Records of which there is one each, such as the drain budget. The name decides the shape.
notes = Table(
    "notes",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("body", Text, nullable=False),
)

# Who has leave to benchmark now. The time is on the uptime clock.
bench_slots = Table(
    "bench_slots",
    metadata,
    Column("node", Name, primary_key=True),
    Column("expires_at", Double, nullable=False),
)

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

sessions = Table(
    "sessions",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("token", String(64), nullable=False),  # its digest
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
