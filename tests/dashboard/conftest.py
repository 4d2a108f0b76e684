import pytest

from preflight_cli.demo.running import start_demo
from tests.support.browser import chromium, watched_page


@pytest.fixture(scope="module")
def demo():
    """A shared demo. A test that changes a node must pick one that nothing else uses."""
    with start_demo() as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def operator(browser, server):
    """A page of the `server` fixture in Chromium, signed in with an operator's token."""
    with watched_page(
        browser, server.url, permissions=["clipboard-read", "clipboard-write"]
    ) as page:
        page.goto(f"/signin?token={server.token('operator')}")
        yield page
