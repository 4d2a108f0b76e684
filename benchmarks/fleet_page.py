"""How soon the fleet page of a large simulated fleet can be used, in Chromium.

python benchmarks/fleet_page.py [--nodes 10000] [--name-length 6]
"""

import argparse
import shutil
import sys
import time
from statistics import median

import load_fleet
from gated_node import Lab
from playwright.sync_api import Browser, sync_playwright
from server_load import Site

RUNS = 7
# Resolves once the browser has painted, and is free to take input.
SETTLED = "new Promise((done) => requestAnimationFrame(() => requestIdleCallback(done)))"


def seconds_to_use(browser: Browser, address: str, token: str, path: str, cells: int) -> float:
    with browser.new_context(base_url=address, ignore_https_errors=True) as context:  # no cache
        context.request.get(f"/signin?token={token}", max_redirects=0)
        page, start = context.new_page(), time.monotonic()
        page.goto(path)
        page.evaluate(SETTLED)
        seconds = time.monotonic() - start
        if (shown := page.evaluate("document.querySelectorAll('.map a').length")) != cells:
            sys.exit(f"{path} shows {shown} nodes, not {cells}")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--name-length", type=int, default=6)
    nodes, name_length = vars(parser.parse_args()).values()
    load_fleet.NAME_PREFIX = "n" * (name_length - 5)
    with Lab() as lab, sync_playwright() as playwright:
        site = Site(lab, f"sqlite:///{lab.folder}/server.db")
        site.grow_to(nodes)
        site.start_server()
        address = f"https://127.0.0.1:{site.client.port}"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        pages = {"/": nodes, f"/?nodes={load_fleet.name_of(0)}": 1, "/signin": 0}
        runs = [
            [seconds_to_use(browser, address, site.reader, *page) for page in pages.items()]
            for _ in range(RUNS)
        ]
    whole, one, form = map(median, zip(*runs, strict=True))
    print(f"{nodes:,} nodes: usable in {whole:.2f} s, at worst {max(r[0] for r in runs):.2f} s")
    print(f"Filtered to one node: {one:.2f} s")
    print(f"The sign-in form: {form:.2f} s, so the whole fleet takes {whole / form:.1f} times that")


if __name__ == "__main__":
    main()
