import pytest

from tests.support.cluster import gated_cluster
from tests.support.draining import DrainingCluster
from tests.support.schedulers import KubernetesAdmin


@pytest.fixture(scope="module")
def slurm_release():
    """This machine's own. To test on each, parametrise this by `RELEASES`, with module scope."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, slurm_release):
    """Four simulated MI300X nodes. Each test begins by calling `reset`."""
    with gated_cluster(tmp_path_factory.mktemp("cluster"), release=slurm_release) as started:
        yield started


@pytest.fixture(scope="module")
def live_cluster(tmp_path_factory):
    """Four nodes that are all this machine, and so can run real benchmarks."""
    with gated_cluster(tmp_path_factory.mktemp("cluster"), is_simulated=False) as started:
        yield started


@pytest.fixture(scope="module")
def kubernetes_admin(control_plane):
    return KubernetesAdmin(control_plane)


@pytest.fixture
def kubernetes_site(kubernetes_admin, tmp_path, monkeypatch):
    """Four healthy Nodes, and a server's tasks that run with the chart's role."""
    monkeypatch.setenv("KUBECONFIG", str(kubernetes_admin.kubeconfig))
    kubernetes_admin.reset()
    with DrainingCluster(tmp_path, admin=kubernetes_admin) as site:
        yield site
