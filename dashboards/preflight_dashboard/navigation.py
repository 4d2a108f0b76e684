"""The navigation bar, put together from the entry that each page declares."""

from collections.abc import Iterable
from typing import NamedTuple


class Entry(NamedTuple):
    """A page's place in the navigation. Pages that name the same section become its tabs."""

    order: int
    section: str
    title: str
    path: str


class Section(NamedTuple):
    title: str
    pages: dict[str, str]  # titles by path; the section opens on the first


def sections_of(entries: Iterable[Entry]) -> list[Section]:
    """Groups the entries by section. A section comes where its first page does."""
    sections: dict[str, dict[str, str]] = {}
    for entry in sorted(entries):
        sections.setdefault(entry.section, {})[entry.path] = entry.title
    return [Section(*each) for each in sections.items()]
