"""The manual's pages, and the examples on them."""

import re

from tests.support.processes import REPO

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted((REPO / "docs").rglob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.S)
    return [block for page in pages for block in pattern.findall(page.read_text())]
