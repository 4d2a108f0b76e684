"""Reads this node's rank in the job from the variables that srun or torchrun set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from preflight.fabric.messages import Candidate
from preflight.model.errors import PreflightError
from preflight.model.fabric import MAX_NODES
from preflight.model.hostlist import expand
from preflight.model.record import clip

MAX_LEADERS = 3  # the first leader, and those that may take over
TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Below the ephemeral range and Kubernetes' node ports, and clear of torchrun's 29400 and 29500.
FIRST_PORT, PORT_SLOTS = 20_000, 3_000
HOW_TO_LAUNCH = (
    "run it once on each node: `srun --ntasks-per-node=1 preflight fabric`, or with "
    "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set"
)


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


def read_rank_info(environment: Mapping[str, str]) -> RankInfo | None:
    """Return this node's rank info, or None if this is not the first task on its node.

    torch.distributed's variables take precedence over Slurm's.
    """
    variables = {name: value for name, value in environment.items() if value}
    missing = [name for name in TORCH_VARIABLES if name not in variables]
    if not missing:
        rank_info = _from_torch_variables(variables)
    elif "SLURM_STEP_NODELIST" in variables:
        rank_info = _from_slurm(variables)
    elif len(missing) < len(TORCH_VARIABLES):
        raise PreflightError(f"{', '.join(missing)} not set; {HOW_TO_LAUNCH}")
    else:
        raise PreflightError(f"this command tests the links between nodes, so {HOW_TO_LAUNCH}")
    if rank_info and rank_info.node_count > MAX_NODES:
        raise PreflightError(
            f"{rank_info.node_count:,} nodes are too many; test {MAX_NODES:,} at a time"
        )
    return rank_info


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
    return RankInfo(
        node_rank,
        node_count,
        [leader],
        job,
        prefix,
        step_names=step if len(step) == node_count else (),
    )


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
