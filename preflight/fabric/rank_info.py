"""This process's place in the job, from the variables that its launcher set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from preflight.fabric.messages import Candidate
from preflight.model.errors import PreflightError
from preflight.model.fabric import MAX_NODES
from preflight.model.hostlist import expand
from preflight.model.report import clip

MOST_LEADERS = 3  # the first, and those that may take over
TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Below the ephemeral range and Kubernetes' node ports, and clear of torchrun's 29400 and 29500.
FIRST_PORT, PORT_SLOTS = 20_000, 3_000
BOTH_WAYS = (
    "run it once on each node: `srun --ntasks-per-node=1 preflight fabric`, or with "
    "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set"
)


@dataclass(frozen=True)
class Place:
    index: int  # among the nodes
    count: int
    candidates: list[Candidate]  # in the order in which they lead
    job: str | None
    prefix: str  # of our keys in a store
    is_by_slurm: bool = False
    names: Sequence[str] = ()  # of all the nodes by index, if known
    step_names: Sequence[str] = ()  # the same, in an order that need not be the ranks'


def find_place(environment: Mapping[str, str]) -> Place | None:
    """None for a task beyond the first on its node."""
    variables = {name: value for name, value in environment.items() if value}
    missing = [name for name in TORCH_VARIABLES if name not in variables]
    if not missing:
        place = _by_rank(variables)
    elif "SLURM_STEP_NODELIST" in variables:
        place = _by_slurm(variables)
    elif len(missing) < len(TORCH_VARIABLES):
        raise PreflightError(f"{', '.join(missing)} not set; {BOTH_WAYS}")
    else:
        raise PreflightError(f"this tests the links between nodes, so {BOTH_WAYS}")
    if place and place.count > MAX_NODES:
        raise PreflightError(f"{place.count:,} nodes are too many; test {MAX_NODES:,} at a time")
    return place


def _by_slurm(variables: Mapping[str, str]) -> Place | None:
    if _number(variables, "SLURM_LOCALID", default=0):
        return None
    names = expand(variables["SLURM_STEP_NODELIST"])
    job, step = _number(variables, "SLURM_JOB_ID"), _number(variables, "SLURM_STEP_ID", default=0)
    port = FIRST_PORT + (job * 31 + step) % PORT_SLOTS * MOST_LEADERS
    candidates = [
        Candidate(index=index, name=name, host=name, port=port + index)
        for index, name in enumerate(names[:MOST_LEADERS])
    ]
    index = _number(variables, "SLURM_NODEID", most=len(names) - 1)
    return Place(index, len(names), candidates, str(job), f"preflight/{job}.{step}", True, names)


def _by_rank(variables: Mapping[str, str]) -> Place | None:
    ranks = _number(variables, "WORLD_SIZE", least=1)
    rank = _number(variables, "RANK", most=ranks - 1)
    local_rank = _number(variables, "LOCAL_RANK", default=0)
    step = expand(variables["SLURM_STEP_NODELIST"]) if "SLURM_STEP_NODELIST" in variables else []
    if "GROUP_WORLD_SIZE" in variables:  # torchrun's
        count = _number(variables, "GROUP_WORLD_SIZE", least=1)
        index = _number(variables, "GROUP_RANK", most=count - 1)
    elif "LOCAL_WORLD_SIZE" in variables:
        each = _number(variables, "LOCAL_WORLD_SIZE", least=1, most=ranks)
        count, (index, local_rank) = -(-ranks // each), divmod(rank, each)
    elif 0 < len(step) < ranks == _number(variables, "SLURM_STEP_NUM_TASKS", default=0):
        count, local_rank = len(step), _number(variables, "SLURM_LOCALID")
        index = _number(variables, "SLURM_NODEID", most=count - 1)
    elif local_rank:
        raise PreflightError(
            f"LOCAL_RANK is {local_rank}, but nothing says how many tasks each node has; "
            "set LOCAL_WORLD_SIZE, or start one task per node"
        )
    else:
        count, index = ranks, rank
    if local_rank:
        return None
    leader = Candidate(
        index=0,
        name="rank 0",
        host=clip(variables["MASTER_ADDR"]).strip("[]") or "?",
        port=_number(variables, "MASTER_PORT", least=1, most=65535),
        is_served=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
    job = clip(variables.get("SLURM_JOB_ID", "")) or None
    prefix = f"preflight/{variables.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return Place(index, count, [leader], job, prefix, step_names=step if len(step) == count else ())


def _number(
    variables: Mapping[str, str],
    name: str,
    least: int = 0,
    most: int = 2**32,
    default: int | None = None,
) -> int:
    text = variables.get(name, "").strip()
    if not text and default is not None:
        return default
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        limits = f"from {least} " + (f"to {most}" if most < 2**32 else "up")
        raise PreflightError(f"{name} is '{clip(text, 40)}'; set it to a whole number {limits}")
    return int(text)
