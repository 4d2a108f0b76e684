"""Implements `JobQueue` for Slurm, with `sbatch` and `squeue`."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from preflight.policy.drain_state import SchedulerNode
from preflight.scheduler.protocol import SchedulerError
from preflight.scheduler.slurm.scontrol import Scontrol, parse_config

# The variable that chooses what a job may preempt, for each kind of preemption.
_PREEMPTION = {"preempt/partition_prio": "SBATCH_PARTITION", "preempt/qos": "SBATCH_QOS"}


@dataclass(frozen=True)
class SlurmQueue:
    """Submits one-node jobs, which get `environment`. Its `SBATCH_*` variables apply to them."""

    scontrol: Scontrol
    environment: Mapping[str, str]

    def check_preempts_nothing(self) -> None:
        preemption = parse_config(self.scontrol.run("show", "config")).name("PreemptType")
        if (variable := _PREEMPTION.get(preemption)) and not self.environment.get(variable):
            raise SchedulerError(
                f"with {preemption}, these jobs could preempt others; "
                f"set {variable} to one that preempts nothing"
            )

    def can_run_on(self, node: SchedulerNode) -> bool:
        return bool(self._partitions(node)) and not node.is_out_of_service

    def nodes_with_job(self, name: str) -> set[str]:
        squeue = self.scontrol.sibling("squeue")
        return set(squeue.run("--all", "--noheader", "--format=%n", f"--name={name}").split())

    def submit(self, name: str, node: SchedulerNode, command: Sequence[str], minutes: int) -> None:
        partitions = ",".join(sorted(self._partitions(node)))
        self.scontrol.sibling("sbatch").run(
            *(f"--job-name={name}", f"--output={name}-{node.name}.out", f"--time={minutes}"),
            *(f"--nodelist={node.name}", "--nodes=1", f"--partition={partitions}"),
            *("--exclusive", "--mem=0", *([f"--gres=gpu:{node.gpus}"] if node.gpus else [])),
            "--priority=TOP",  # Slurm ignores this unless it comes from an operator
            "--propagate=NONE",  # cron's limit on locked memory is too low for RDMA
            *("--no-requeue", "--export=ALL", f"--wrap=exec {shlex.join(command)}"),
            environment=self.environment,
        )

    def _partitions(self, node: SchedulerNode) -> frozenset[str]:
        chosen = self.environment.get("SBATCH_PARTITION")
        return node.partitions.intersection(chosen.split(",")) if chosen else node.partitions
