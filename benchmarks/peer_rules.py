"""Other tools' straggler rules, reimplemented by us from their documents and source.

Each gets its best shot: the median of a run's samples, and the same retest as ours.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from preflight.simulate.benchmarks import Values

Flags = NDArray[np.bool_]


def superbench(tflops: Values) -> Flags:
    """Drop what is 5% below the mean until nothing is dropped; flag what is 5% below the last."""
    kept = tflops
    while (near := kept >= 0.95 * kept.mean()).sum() < len(kept):
        kept = kept[near]
    flags: Flags = tflops < 0.95 * kept.mean()
    return flags


def dlrover(tflops: Values) -> Flags:
    """A time above twice the median."""
    flags: Flags = 1 / tflops > 2 * np.median(1 / tflops)
    return flags


def node_smoke(tflops: Values) -> Flags:
    """Below 600 TFLOP/s, whatever the GPU."""
    return tflops < 600


RULES: dict[str, Callable[[Values], Flags]] = {
    "SuperBench": superbench,
    "DLRover": dlrover,
    "node_smoke": node_smoke,
}
