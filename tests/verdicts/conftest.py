"""Fixtures for the tests that go all the way from a node's reports to its verdict and its drain."""

from contextlib import ExitStack

import pytest

from tests.support.lifecycle import Site
from tests.support.repairing import RepairingSite


@pytest.fixture
def cluster(tmp_path):
    """Return a function that starts a server with simulated nodes and a fake Slurm."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Site(tmp_path, *args, **options))


@pytest.fixture
def start_repairing(tmp_path):
    """Yield a function that starts a small site whose server reboots faulty nodes."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(RepairingSite(tmp_path, **settings))
