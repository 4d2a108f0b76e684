"""Cuts a log down to the words that the rules match, which is all that a snapshot holds of it."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from preflight.checks.kernel.events import LONGEST_LINE, classify
from preflight.checks.kernel.records import Record, from_kmsg
from preflight.checks.kernel.rules import drivers
from preflight.model.text import strip_colours

_SAVED = "# host, time and text of a saved log's lines about hardware\n"
_KMSG_LINE = r"(?:\d{1,4},\d{1,20},\d{1,20}[,;]| |\n|\Z)"
_ENDS = 1 << 16


def hardware_lines(log: str, cursor: Record | None = None) -> str:
    """Return the matched part of each line, between the first and last records without their text.

    Of /dev/kmsg, what lies well before `cursor` is left out, so that an old flood costs nothing.
    """
    if log.startswith(_SAVED):
        return log
    log = _plain(log)
    read_up_to = log.find(cursor.mark) if cursor and cursor.number is not None else 0
    offset = max(read_up_to - LONGEST_LINE, 0)
    if from_kmsg(log[:_ENDS].lstrip("\n")) and not _has_other_lines(log, offset):
        lines = [*log[:_ENDS].split("\n")[:9], *log[-_ENDS:].split("\n")[-99:]]
        ends = [replace(record, text="") for record in map(from_kmsg, lines) if record]
        records = filter(None, map(from_kmsg, _lines_worth_a_look(log, offset)))
        kept = _matched(sorted([*ends, *records], key=lambda record: record.number or 0))
        return "".join(f"6{record.mark}-;{record.text}\n" for record in kept)

    from preflight.checks.kernel.log_formats import read_saved  # the live log never needs it

    hosts = groupby(read_saved(log), key=lambda record: record.host)
    kept = [record for _, records in hosts for record in _matched(list(records))]
    return _SAVED + "".join(f"{json.dumps([r.host, r.stamp, r.text])}\n" for r in kept)


def records_in(excerpt: str) -> list[Record]:
    if not excerpt.startswith(_SAVED):
        return list(filter(None, map(from_kmsg, excerpt.split("\n"))))
    rows = (map(str, json.loads(line)) for line in excerpt.split("\n")[1:-1])
    return [Record(text, stamp, host=host) for host, stamp, text in rows]


def _plain(log: str) -> str:
    """Undo what terminals, web pages and crashes do to a log. /dev/kmsg escapes all of these."""
    for stray in "\0\ufeff\x1e":
        log = log.replace(stray, "")
    log = log.replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    return strip_colours(log)


def _has_other_lines(log: str, offset: int) -> bool:
    """/dev/kmsg escapes a newline in a message, so no user can make this true of it."""
    return re.compile(rf"\n(?!{_KMSG_LINE})").search(log, offset) is not None


def _matched(records: list[Record]) -> list[Record]:
    sightings = ((record, classify(record.text)) for record in records if record.text)
    kept = [replace(record, text=sighting.text) for record, sighting in sightings if sighting]
    return [replace(records[0], text=""), *kept, replace(records[-1], text="")]


def _lines_worth_a_look(log: str, offset: int) -> Iterator[str]:
    """Searches the whole text at once, which is many times faster than going line by line."""
    spans = set()
    for word in {word for driver in drivers() for word in driver.words}:
        end = offset
        while (at := log.find(word, end)) >= 0:
            end = log.find("\n", at)
            end = len(log) if end < 0 else end
            spans.add((log.rfind("\n", 0, at) + 1, end))
    return (log[start:end] for start, end in sorted(spans) if end - start <= LONGEST_LINE)
