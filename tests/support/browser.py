"""Runs Debian's Chromium, and fails a test on page errors or requests to other hosts."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000


@contextmanager
def chromium():
    """Yield a browser. Playwright's event loop takes this thread, so keep it to one module."""
    program = shutil.which("chromium") or pytest.skip("needs chromium; .ci/run lists the packages")
    expect.set_options(timeout=TIMEOUT_MS)
    # So that not even the browser's own services can find another host.
    flags = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def watched_page(browser, address, **options):
    """Yield a page. A test that provokes an error must remove it from `page.errors`."""
    with browser.new_context(base_url=address, **options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page, requested = context.new_page(), []
        page.errors = []
        page.on(
            "console", lambda message: message.type == "error" and page.errors.append(message.text)
        )
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("request", lambda request: requested.append(request.url))
        yield page
        assert page.errors == [], page.errors
        assert requested
        assert [url for url in requested if not url.startswith((f"{address}/", "data:"))] == []


def copy(button):
    """Press a Copy button, and return what the clipboard then holds."""
    button.click()
    expect(button).to_have_text("Copied")
    return button.page.evaluate("navigator.clipboard.readText()")
