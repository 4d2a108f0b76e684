import pytest

from preflight_cli.demo.running import start_demo


@pytest.fixture(scope="module")
def demo():
    """A shared demo. A test that changes a node must pick one that nothing else uses."""
    with start_demo() as running:
        yield running
