"""How the leader turns its workers' times into speeds."""

import pytest

from preflight.fabric.dispatch import evaluate_group
from preflight.fabric.messages import WorkerResult


@pytest.mark.parametrize(("collective", "gbs"), [("allreduce", 3), ("alltoall", 1.5)])
def test_bus_bandwidth_is_as_rccl_tests_defines_it(collective, gbs):
    ranks = [WorkerResult(state="ok", seconds=0.5)] * 4
    assert evaluate_group(ranks, collective, 10**9) == ("ok", pytest.approx(gbs))
