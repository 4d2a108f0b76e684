"""Implements `BatchScheduler`, `AgentScheduler` and `Rebooter` for Slurm."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil

from preflight.model import hostlist
from preflight.model.base_record import NODE_NAME, clip
from preflight.model.units import to_datetime
from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import JobPlacement, JobState, SchedulerError
from preflight.scheduler.slurm import topology
from preflight.scheduler.slurm.node import SlurmNode, parse_flags, parse_nodes
from preflight.scheduler.slurm.scontrol import Scontrol
from preflight.scheduler.topology import Switches

# These say how a node was created, and nothing of whether it can take a job.
_ORIGIN_FLAGS = {"CLOUD", "DYNAMIC_NORM", "DYNAMIC_FUTURE"}
# In these states, `EndTime` is only the time limit.
UNFINISHED_STATES = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING")
_RUNNING = re.compile(rf"^ +JobState=({'|'.join(UNFINISHED_STATES)})", re.M)
_SHARES_GPUS = re.compile(r"gres[:/](shard|mps)\b")


@dataclass(frozen=True)
class Slurm:
    """Reads and changes Slurm's nodes and jobs through `scontrol`."""

    scontrol: Scontrol

    def nodes(self, names: Collection[str] = ()) -> dict[str, SchedulerNode]:
        which = [_safe_host_list(names)] if names else []
        output = self.scontrol.run("--all", "show", "node", *which)
        if not (found := parse_nodes(output)):
            raise SchedulerError(f"`scontrol show node` listed no node: {clip(output, 100)}")
        return {name: to_scheduler_node(node) for name, node in found.items()}

    def drain(self, names: Collection[str], reason: str) -> None:
        nodes = _safe_host_list(names)
        self.scontrol.run("update", f"NodeName={nodes}", "State=DRAIN", f"Reason={reason}")

    def undrain(self, names: Collection[str]) -> None:
        # Not RESUME, which would also clear DOWN and a pending reboot.
        self.scontrol.run("update", f"NodeName={_safe_host_list(names)}", "State=UNDRAIN")

    def reboot(self, name: str, reason: str) -> None:
        # With ASAP or nextstate, Slurm would return the node to service untested.
        self.scontrol.run("reboot", f"reason={reason}", _safe_host_list([name]))

    def has_jobs(self, name: str) -> bool:
        squeue, where = self.scontrol.sibling("squeue"), f"--nodelist={_safe_host_list([name])}"
        return bool(squeue.run("--all", "--noheader", "--format=%A", where).strip())

    def find_job(self, job_id: str) -> JobPlacement:
        output = self.scontrol.run("show", "job", job_id)  # Slurm forgets a job soon after its end
        blocks = re.split(r"^(?=JobId=\d)", output, flags=re.M)[1:]
        # The number of a whole array or heterogeneous job is also that of one of its members.
        matches = [block for block in blocks if block.startswith(f"JobId={job_id} ")] or blocks
        if len(matches) != 1:
            raise SchedulerError(
                f"Slurm lists {len(matches)} jobs as {job_id}; name one, like 123_4 or 123+1"
            )

        def field(pattern: str) -> str:
            found = re.search(pattern, matches[0], re.M)
            return found[1] if found else ""

        state, nodes = field(r"^ +JobState=(\S+)"), field(r"^ +NodeList=([^\s(]*)")
        start, end = field(r"^ +StartTime=(\d+) "), field(r"^ +StartTime=\S+ EndTime=(\d+)\b")
        if state == "PENDING" or not (nodes and start):
            raise SchedulerError(f"job {job_id} has no nodes: its state is {state or 'not known'}")
        ended = to_datetime(int(end)) if end and state not in UNFINISHED_STATES else None
        return JobPlacement(field(r"\AJobId=(\d+)"), nodes, to_datetime(int(start)), ended)

    def node_address(self, name: str) -> str | None:
        return _node_addr(name, self.scontrol)

    def find_switches(self, nodes: Iterable[str], file: Path | None) -> tuple[Switches, list[str]]:
        return topology.find_switches(file, nodes, self.scontrol)

    def with_timeout(self, seconds: float) -> "Slurm":
        return Slurm(replace(self.scontrol, timeout=seconds))

    def runs_jobs_here(self) -> bool:
        return any(process.info["name"] == "slurmd" for process in psutil.process_iter(["name"]))

    def job_state(self, job_id: str) -> JobState:
        try:
            # With no id, scontrol would list every job.
            output = self.scontrol.run("show", "job", job_id) if job_id else ""
        except SchedulerError as error:
            if "Invalid job id" not in str(error):
                raise
            output = ""
        return JobState(bool(_RUNNING.search(output)), bool(_SHARES_GPUS.search(output)))

    def may_drain(self, node: SchedulerNode, reason: str) -> bool:
        return SlurmNode(node.name, parse_flags(node.state), node.reason).accepts(reason)

    def parse_node(self, name: str, state: str, reason: str) -> SchedulerNode:
        return to_scheduler_node(SlurmNode(name, parse_flags(state), reason))


def to_scheduler_node(node: SlurmNode) -> SchedulerNode:
    """Translate Slurm's state flags into the terms that all schedulers share."""
    flags = node.flags
    has_no_job = "IDLE" in flags and "MAINTENANCE" not in flags
    return SchedulerNode(
        name=node.name,
        state=node.state,
        reason=node.reason,
        boot_time=node.boot_time,
        is_drained=node.is_drained,
        is_out_of_service=node.is_out_of_service,
        is_someone_elses=node.is_someone_elses,
        description=node.description,
        is_busy=node.is_busy,
        is_idle=has_no_job and "COMPLETING" not in flags,
        is_about_to_idle=has_no_job and "COMPLETING" in flags,
        is_available=flags - _ORIGIN_FLAGS == {"IDLE"},
        is_fully_allocated="ALLOCATED" in flags,
        is_responding="NOT_RESPONDING" not in flags,
        gpus=node.gpus,
        host_name=node.host_name,
        partitions=node.partitions,
    )


@cache
def _node_addr(name: str, scontrol: Scontrol) -> str | None:
    """Return a node's NodeAddr. It is cached, since a fabric run asks often while it waits."""
    try:
        found = re.search(r"\bNodeAddr=(\S+)", scontrol.run("show", "node", name))
    except SchedulerError:
        return None
    return found[1] if found else None


def _safe_host_list(names: Collection[str]) -> str:
    """Fold names into a host list, after refusing any that Slurm would read as several nodes."""
    for name in names:
        if not re.fullmatch(NODE_NAME, name) or name.upper() == "ALL":  # ALL means every node
            raise SchedulerError(f"'{clip(name, 60)}' is not the name of one node")
    return hostlist.fold(names)
