import pytest

from tests.support.cluster import gated_cluster
from tests.support.draining import DrainingCluster
from tests.support.schedulers import KubernetesAdmin
from tests.support.slurm import RELEASES


def pytest_generate_tests(metafunc):
    """Run each test that needs `slurm_release` on every release.

    Those that run alone, in a browser or on a fabric, cost the most and do not depend on it.
    A test may also parametrise it for itself.
    """
    test = metafunc.definition
    has_chosen = any("slurm_release" in mark.args[0] for mark in test.iter_markers("parametrize"))
    if "slurm_release" in metafunc.fixturenames and not has_chosen:
        releases = RELEASES[:1] if test.get_closest_marker("alone") else RELEASES
        metafunc.parametrize("slurm_release", releases, scope="module")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, slurm_release):
    """Four simulated MI300X nodes. Each test begins by calling `reset`."""
    with gated_cluster(tmp_path_factory.mktemp("cluster"), release=slurm_release) as started:
        yield started


@pytest.fixture(scope="module")
def live_cluster(tmp_path_factory, slurm_release):
    """Four nodes that are all this machine, and so can run real benchmarks."""
    folder = tmp_path_factory.mktemp("cluster")
    with gated_cluster(folder, is_simulated=False, release=slurm_release) as started:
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
