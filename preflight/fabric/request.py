"""What the user asked for, and how they are told."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from preflight.fabric.messages import MAX_BYTES
from preflight.model.errors import PreflightError
from preflight.model.fabric import MAX_RAILS, MAX_ROUNDS, USUAL_ROUNDS, FabricRun, Verdict
from preflight.model.report import clip
from preflight.model.units import bytes_in
from preflight.scheduler.factory import read_topology

USUAL_TIMEOUT = 60
LEAST_TIMEOUT = 3  # a test measures for a second, between two that are verified
LEAST_BYTES = 1024


@dataclass(frozen=True)
class Request:
    """The leader's holds for the whole run."""

    rails: Sequence[str]
    size: int | None
    rounds: int
    timeout: float
    topology: Path | None
    oversubscription: float


@dataclass(frozen=True)
class Audience:
    """Only the node that leads calls these."""

    say: Callable[[str], None]  # progress, and why the run could not be done
    show: Callable[[Verdict], None]
    store: Callable[[FabricRun], None]


def read_request(
    rails: str | None,
    size: str | None,
    rounds: int | None,
    timeout: float | None,
    topology: Path | None,
    oversubscription: float | None,
) -> Request:
    """From the flags, of which None was not given. Mistakes show now, not after torch loads."""
    if topology:
        read_topology(topology)
    return Request(
        rails=() if rails is None else _rails(rails),
        size=None if size is None else _bytes(size),
        rounds=int(_within("--rounds", rounds, USUAL_ROUNDS, 1, MAX_ROUNDS)),
        timeout=_within("--timeout", timeout, USUAL_TIMEOUT, LEAST_TIMEOUT, 3600),
        topology=topology,
        oversubscription=_within("--oversubscription", oversubscription, 1, 1, 64),
    )


def _within(flag: str, value: float | None, usual: float, least: float, most: float) -> float:
    if value is not None and not least <= value <= most:
        raise PreflightError(f"{flag} is {value}; give a number from {least} to {most}")
    return usual if value is None else value


def _rails(text: str) -> list[str]:
    # As in NCCL_IB_HCA, `mlx5_0:1` is `mlx5_0`.
    names = list(dict.fromkeys(name.removesuffix(":1") for name in text.replace(",", " ").split()))
    if not 0 < len(names) <= MAX_RAILS or not all(re.fullmatch(r"\w[!-~]{0,79}", n) for n in names):
        raise PreflightError(
            f"--rails is '{clip(text, 60)}'; give up to {MAX_RAILS} RDMA devices or network "
            "interfaces, like ionic_0,ionic_1"
        )
    return names


def _bytes(text: str) -> int:
    count = bytes_in(text)
    if not LEAST_BYTES <= count <= MAX_BYTES:
        raise PreflightError(f"--size is '{clip(text, 40)}'; give 1KiB to 16GiB, like 4MiB")
    return count // 4 * 4  # whole float32 values
