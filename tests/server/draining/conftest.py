import pytest

from tests.support.draining import DrainingCluster


@pytest.fixture
def start_cluster(tmp_path):
    """Yield a function that starts a small cluster with an in-memory Slurm."""

    def start(size=4, **settings):
        started.append(DrainingCluster(tmp_path, size, **settings))
        return started[-1]

    started = []
    yield start
    started[-1].close()
