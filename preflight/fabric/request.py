"""The options of a fabric run, and the callbacks that get its output."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from preflight.fabric.messages import MAX_BYTES
from preflight.model.errors import PreflightError
from preflight.model.fabric import DEFAULT_ROUNDS, MAX_RAILS, MAX_ROUNDS, FabricRun, FabricVerdict
from preflight.model.record import clip
from preflight.model.units import parse_size
from preflight.scheduler.factory import read_topology

DEFAULT_TIMEOUT = 60
MIN_TIMEOUT = 3  # a test measures for a second, between two verified all-reduces
MIN_BYTES = 1024


@dataclass(frozen=True)
class FabricRequest:
    """The validated flags of `preflight fabric`. The leader's apply to the whole run."""

    rails: Sequence[str]
    size: int | None
    rounds: int
    timeout: float
    topology: Path | None
    oversubscription: float


@dataclass(frozen=True)
class RunOutput:
    """Where a run's progress and results go. Only the leader calls these."""

    progress: Callable[[str], None]  # also gets the reason if the run fails
    show: Callable[[FabricVerdict], None]
    store: Callable[[FabricRun], None]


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


def _in_range(
    flag: str, value: float | None, default: float, minimum: float, maximum: float
) -> float:
    if value is not None and not minimum <= value <= maximum:
        raise PreflightError(f"{flag} is {value}; give a number from {minimum} to {maximum}")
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
