from contextlib import ExitStack

import pytest

from tests.support.draining import DrainingCluster
from tests.support.repairing import RepairingSite


@pytest.fixture
def start_cluster(tmp_path):
    """Yield a function that starts a small cluster with an in-memory Slurm."""

    def start(size=4, **settings):
        started.append(DrainingCluster(tmp_path, size, **settings))
        return started[-1]

    started = []
    yield start
    started[-1].close()


@pytest.fixture
def start_site(tmp_path):
    """Yield a function that starts a small site whose server reboots faulty nodes."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(RepairingSite(tmp_path, **settings))
