"""Reads what a fabric run starts from: its flags, and the variables that its launcher sets."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from preflight.fabric.messages import MAX_BYTES, Candidate
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.fabric import DEFAULT_ROUNDS, MAX_NODES, MAX_RAILS, MAX_ROUNDS
from preflight.model.hostlist import expand
from preflight.model.units import parse_size
from preflight.scheduler.factory import read_topology

DEFAULT_TIMEOUT = 60
MIN_TIMEOUT = 3  # a test measures for a second, between two verified all-reduces
MIN_BYTES = 1024
MAX_LEADERS = 3  # the first leader, and those that may take over
TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Below the ephemeral range and Kubernetes' node ports, and clear of torchrun's 29400 and 29500.
FIRST_PORT, PORT_SLOTS = 20_000, 3_000
HOW_TO_LAUNCH = (
    "run it once on each node: under `srun`, or with RANK, WORLD_SIZE, MASTER_ADDR and "
    "MASTER_PORT set"
)
# A pod gives its place in torchrun's own variables, as Kubeflow Trainer does. Each entry has the
# variables that may hold one value, the preferred one first, and how to get it.
POD_VARIABLES = {
    ("PET_NODE_RANK", "JOB_COMPLETION_INDEX"): "give the Job `completionMode: Indexed`",
    ("PET_NNODES",): "set it to the number of pods",
    ("PET_MASTER_ADDR", "MASTER_ADDR"): "set it to the first pod's DNS name, like JOB-0.SERVICE",
}
# A JobSet with several Jobs must also set these, from its labels.
JOBSET_VARIABLES = "JOBSET_JOB_INDEX", "JOBSET_REPLICAS"
POD_START_TIMEOUTS = 5  # pods are scheduled and pull their images one by one


@dataclass(frozen=True)
class FabricRequest:
    """The validated flags of the fabric test. The leader's apply to the whole run."""

    rails: Sequence[str]
    size: int | None
    rounds: int
    timeout: float
    topology: Path | None
    oversubscription: float


def parse_request(
    rails: str | None,
    size: str | None,
    rounds: int | None,
    timeout: float | None,
    topology: Path | None,
    oversubscription: float | None,
) -> FabricRequest:
    """Validate the flags, so that mistakes show before torch loads. None means not given."""
    if topology:
        read_topology(topology)
    return FabricRequest(
        rails=() if rails is None else _parse_rails(rails),
        size=None if size is None else _parse_size(size),
        rounds=int(_in_range("--rounds", rounds, DEFAULT_ROUNDS, 1, MAX_ROUNDS)),
        timeout=_in_range("--timeout", timeout, DEFAULT_TIMEOUT, MIN_TIMEOUT, 3600),
        topology=topology,
        oversubscription=_in_range("--oversubscription", oversubscription, 1, 1, 64),
    )


def _in_range(flag: str, value: float | None, default: float, low: float, high: float) -> float:
    if value is not None and not low <= value <= high:
        raise PreflightError(f"{flag} is {value}; give a number from {low} to {high}")
    return default if value is None else value


def _parse_rails(text: str) -> list[str]:
    # As in NCCL_IB_HCA, `mlx5_0:1` is `mlx5_0`.
    names = list(dict.fromkeys(name.removesuffix(":1") for name in text.replace(",", " ").split()))
    are_valid = all(re.fullmatch(r"\w[!-~]{0,79}", name) for name in names)
    if not 0 < len(names) <= MAX_RAILS or not are_valid:
        raise PreflightError(
            f"--rails is '{clip(text, 60)}'; give up to {MAX_RAILS} RDMA devices or network "
            "interfaces, like ionic_0,ionic_1"
        )
    return names


def _parse_size(text: str) -> int:
    count = parse_size(text)
    if not MIN_BYTES <= count <= MAX_BYTES:
        raise PreflightError(f"--size is '{clip(text, 40)}'; give 1KiB to 16GiB, like 4MiB")
    return count // 4 * 4  # whole float32 values


@dataclass(frozen=True)
class RankInfo:
    """This node's rank among the job's nodes, and where to find the leader."""

    node_rank: int
    node_count: int
    candidates: list[Candidate]  # in the order in which they lead
    job: str | None
    prefix: str  # for this run's keys in a store
    from_slurm: bool = False
    names: Sequence[str] = ()  # of all nodes by node rank, if known
    step_names: Sequence[str] = ()  # the Slurm step's nodes, perhaps in another order
    is_pod: bool = False  # of Kubernetes, with no Slurm on top

    def start_timeout(self, timeout: float) -> float:
        """Return how long to wait for another node's task to start."""
        return timeout * POD_START_TIMEOUTS if self.is_pod else timeout


ALONE = RankInfo(0, 1, candidates=[], job=None, prefix="preflight")


def read_rank_info(
    environment: Mapping[str, str], node: str | None = None, may_be_alone: bool = False
) -> RankInfo | None:
    """Return this node's rank info, or None if this is not the first task on its node.

    `node` is its name in the settings. With `may_be_alone` no launcher is needed, except in a job
    that has other nodes to test.
    """
    variables = {name: value for name, value in environment.items() if value}
    missing = [name for name in TORCH_VARIABLES if name not in variables]
    is_pod = "KUBERNETES_SERVICE_HOST" in variables and "SLURM_JOB_ID" not in variables
    has_pod_rank = "PET_NODE_RANK" in variables or "JOB_COMPLETION_INDEX" in variables
    has_peers = len(missing) < len(TORCH_VARIABLES) or "PET_NNODES" in variables
    if not missing:  # torch.distributed's variables take precedence over Slurm's
        rank_info = _from_torch_variables(variables)
    elif "SLURM_STEP_NODELIST" in variables:
        rank_info = _from_slurm(variables)
    elif has_pod_rank or (is_pod and (has_peers or not may_be_alone)):
        rank_info = _from_pod(variables)
    elif len(missing) < len(TORCH_VARIABLES):
        raise PreflightError(f"{', '.join(missing)} not set; {HOW_TO_LAUNCH}")
    elif may_be_alone and _read_int(variables, "SLURM_JOB_NUM_NODES", default=1) == 1:
        rank_info = ALONE
    else:
        raise PreflightError(f"this command tests the links between nodes, so {HOW_TO_LAUNCH}")
    if rank_info is None:
        return None
    if (count := rank_info.node_count) > MAX_NODES:
        raise PreflightError(f"{count:,} nodes are too many; test {MAX_NODES:,} at a time")
    if is_pod and not node and count > 1:
        raise PreflightError(
            "a pod's host name is not its node's; add to this container's env: "
            "{name: PREFLIGHT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}"
        )
    return replace(rank_info, is_pod=is_pod and bool(node))


def _from_slurm(variables: Mapping[str, str]) -> RankInfo | None:
    if _read_int(variables, "SLURM_LOCALID", default=0):
        return None
    names = expand(variables["SLURM_STEP_NODELIST"])
    job = _read_int(variables, "SLURM_JOB_ID")
    step = _read_int(variables, "SLURM_STEP_ID", default=0)
    # Each step gets its own ports, one for each candidate, so that two runs can share a node.
    port = FIRST_PORT + (job * 31 + step) % PORT_SLOTS * MAX_LEADERS
    candidates = [
        Candidate(node_rank=node_rank, name=name, host=name, port=port + node_rank)
        for node_rank, name in enumerate(names[:MAX_LEADERS])
    ]
    node_rank = _read_int(variables, "SLURM_NODEID", maximum=len(names) - 1)
    prefix = f"preflight/{job}.{step}"
    return RankInfo(
        node_rank, len(names), candidates, str(job), prefix, from_slurm=True, names=names
    )


def _from_torch_variables(variables: Mapping[str, str]) -> RankInfo | None:
    world_size = _read_int(variables, "WORLD_SIZE", minimum=1)
    rank = _read_int(variables, "RANK", maximum=world_size - 1)
    local_rank = _read_int(variables, "LOCAL_RANK", default=0)
    step = expand(variables["SLURM_STEP_NODELIST"]) if "SLURM_STEP_NODELIST" in variables else []
    if "GROUP_WORLD_SIZE" in variables:  # set by torchrun
        node_count = _read_int(variables, "GROUP_WORLD_SIZE", minimum=1)
        node_rank = _read_int(variables, "GROUP_RANK", maximum=node_count - 1)
    elif "LOCAL_WORLD_SIZE" in variables:
        per_node = _read_int(variables, "LOCAL_WORLD_SIZE", minimum=1, maximum=world_size)
        node_count = math.ceil(world_size / per_node)
        node_rank, local_rank = divmod(rank, per_node)
    elif 0 < len(step) < world_size == _read_int(variables, "SLURM_STEP_NUM_TASKS", default=0):
        # The ranks are the tasks of a Slurm step, with several on each node.
        node_count, local_rank = len(step), _read_int(variables, "SLURM_LOCALID")
        node_rank = _read_int(variables, "SLURM_NODEID", maximum=node_count - 1)
    elif local_rank:
        raise PreflightError(
            f"LOCAL_RANK is {local_rank}, but the number of tasks per node is unknown; "
            "set LOCAL_WORLD_SIZE, or start one task per node"
        )
    else:
        node_count, node_rank = world_size, rank
    if local_rank:
        return None
    leader = Candidate(
        node_rank=0,
        name="rank 0",
        host=clip(variables["MASTER_ADDR"]).strip("[]") or "?",
        port=_read_int(variables, "MASTER_PORT", minimum=1, maximum=65535),
        has_store=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
    job = clip(variables.get("SLURM_JOB_ID", "")) or None
    prefix = f"preflight/{variables.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    step_names = step if len(step) == node_count else ()
    return RankInfo(node_rank, node_count, [leader], job, prefix, step_names=step_names)


def _from_pod(variables: Mapping[str, str]) -> RankInfo:
    """Read the place of a pod in an Indexed Job, of which JobSets and TrainJobs are made."""
    if variables.get("PET_NNODES") == "1":
        return ALONE
    rank_name, count_name, host_name = _find_pod_variables(variables)
    node_count = _read_int(variables, count_name, minimum=1)
    job, jobs = 0, 1
    if rank_name == "JOB_COMPLETION_INDEX" and variables.keys() & JOBSET_VARIABLES:
        jobs = _read_int(variables, "JOBSET_REPLICAS", minimum=1)  # each counts its pods from 0
        job = _read_int(variables, "JOBSET_JOB_INDEX", maximum=jobs - 1)
    per_job, rest = divmod(node_count, jobs)
    if rest:
        raise PreflightError(
            f"{count_name} is {node_count}; set it to the number of pods in all {jobs} Jobs"
        )
    node_rank = job * per_job + _read_int(variables, rank_name, maximum=per_job - 1)
    host = clip(variables[host_name]).strip("[]") or "?"
    # Not the trainer's port, and another for each job, since pods may share their host's network.
    port = FIRST_PORT + zlib.crc32(host.encode(errors="replace")) % PORT_SLOTS
    leader = Candidate(node_rank=0, name="rank 0", host=host, port=port)
    return RankInfo(node_rank, node_count, [leader], job=None, prefix="preflight")


def _find_pod_variables(variables: Mapping[str, str]) -> list[str]:
    """Return the name that is set of each entry in `POD_VARIABLES`, or say what the pod lacks."""
    found, lacking = [], []
    for names, advice in POD_VARIABLES.items():
        if name := next((name for name in names if name in variables), None):
            found.append(name)
        else:
            lacking.append(f"{names[0]} ({advice})")
    if lacking:
        raise PreflightError(
            f"this container lacks {' and '.join(lacking)}; under Kubeflow Trainer, name it in the "
            "runtime's mlPolicy.torch.envInjection instead"
        )
    return found


def _read_int(
    variables: Mapping[str, str],
    name: str,
    minimum: int = 0,
    maximum: int = 2**32,
    default: int | None = None,
) -> int:
    text = variables.get(name, "").strip()
    if not text and default is not None:
        return default
    is_number = text.isascii() and text.isdecimal() and len(text) < 20
    if not (is_number and minimum <= int(text) <= maximum):
        limits = f"from {minimum} " + (f"to {maximum}" if maximum < 2**32 else "up")
        raise PreflightError(f"{name} is '{clip(text, 40)}'; set it to a whole number {limits}")
    return int(text)
