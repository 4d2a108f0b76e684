"""The manual's pages, and the examples on them."""

import re
from textwrap import dedent

from tests.support.processes import REPO

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted((REPO / "docs").rglob("*.md"))]


def blocks(language, pages=PAGES):
    """Returns the code blocks in that language, without the indentation of a numbered step."""
    pattern = re.compile(rf"```{language}\n(.*?)```", re.S)
    return [dedent(block) for page in pages for block in pattern.findall(page.read_text())]
