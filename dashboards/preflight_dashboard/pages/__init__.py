"""One module or folder for each page. Pages lay out the server's answers and decide nothing.

A page's `router` and `NAVIGATION` are found without being listed anywhere.
"""

from collections.abc import Iterable
from typing import NamedTuple


class NavigationEntry(NamedTuple):
    """A page's place in the navigation. Pages that name the same section become its tabs."""

    order: int
    section: str
    title: str
    path: str


class Section(NamedTuple):
    """One item of the navigation bar."""

    title: str
    pages: dict[str, str]  # titles by path; the section opens on the first


def group_into_sections(entries: Iterable[NavigationEntry]) -> list[Section]:
    """Group the entries by section, in the order of each section's first page."""
    sections: dict[str, dict[str, str]] = {}
    for entry in sorted(entries):
        sections.setdefault(entry.section, {})[entry.path] = entry.title
    return [Section(title, pages) for title, pages in sections.items()]
