import pytest

from tests.support.cluster import gated_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Four simulated MI300X nodes. Each test begins by calling `reset`."""
    with gated_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(scope="module")
def live_cluster(tmp_path_factory):
    """Four nodes that are all this machine, and so can run real benchmarks."""
    with gated_cluster(tmp_path_factory.mktemp("cluster"), is_simulated=False) as started:
        yield started
