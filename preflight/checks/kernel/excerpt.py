"""Reduces a kernel log to the text that the rules match, which is all that a snapshot stores."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from preflight.checks.kernel.events import MAX_LINE_LENGTH, classify
from preflight.checks.kernel.records import Record, parse_kmsg_line
from preflight.checks.kernel.rules import drivers
from preflight.model.decoding import strip_colours

_SAVED_HEADER = "# host, time and text of a saved log's lines about hardware\n"
_KMSG_LINE = r"(?:\d{1,4},\d{1,20},\d{1,20}[,;]| |\n|\Z)"
_END_CHARACTERS = 1 << 16


def log_excerpt(log: str, cursor: Record | None = None) -> str:
    """Return the excerpt of a log: the matched part of each line that a rule matches.

    The first and last records are kept too, without their text. Of /dev/kmsg, lines well before
    `cursor` are skipped, so that an old flood costs nothing.
    """
    if log.startswith(_SAVED_HEADER):
        return log
    log = _clean_up(log)
    read_up_to = log.find(cursor.kmsg_key) if cursor and cursor.number is not None else 0
    offset = max(read_up_to - MAX_LINE_LENGTH, 0)
    if parse_kmsg_line(log[:_END_CHARACTERS].lstrip("\n")) and not _has_other_lines(log, offset):
        return _kmsg_excerpt(log, offset)
    return _saved_log_excerpt(log)


def parse_excerpt(excerpt: str) -> list[Record]:
    """Parse an excerpt into records."""
    if not excerpt.startswith(_SAVED_HEADER):
        return _parse_kmsg(excerpt.split("\n"))
    rows = (map(str, json.loads(line)) for line in excerpt.split("\n")[1:-1])
    return [Record(text, stamp, host=host) for host, stamp, text in rows]


def _kmsg_excerpt(log: str, offset: int) -> str:
    # A few lines at each end are parsed to find the first and the last record.
    first_lines = log[:_END_CHARACTERS].split("\n")[:9]
    last_lines = log[-_END_CHARACTERS:].split("\n")[-99:]
    ends = [replace(record, text="") for record in _parse_kmsg([*first_lines, *last_lines])]
    records = [*ends, *_parse_kmsg(_candidate_lines(log, offset))]
    kept = _matched_parts(sorted(records, key=lambda record: record.number or 0))
    return "".join(f"6{record.kmsg_key}-;{record.text}\n" for record in kept)


def _saved_log_excerpt(log: str) -> str:
    # Imported here to save time and memory, since the live log never needs it.
    from preflight.checks.kernel.log_formats import parse_saved_log

    hosts = groupby(parse_saved_log(log), key=lambda record: record.host)
    kept = [record for _, records in hosts for record in _matched_parts(list(records))]
    rows = ([record.host, record.stamp, record.text] for record in kept)
    return _SAVED_HEADER + "".join(f"{json.dumps(row)}\n" for row in rows)


def _parse_kmsg(lines: Iterable[str]) -> list[Record]:
    return [record for line in lines if (record := parse_kmsg_line(line))]


def _clean_up(log: str) -> str:
    """Undo what terminals, web pages and crashes do to a log. /dev/kmsg escapes all of these."""
    for stray in "\0\ufeff\x1e":
        log = log.replace(stray, "")
    log = log.replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")
    return strip_colours(log)


def _has_other_lines(log: str, offset: int) -> bool:
    """Return whether any line is not in /dev/kmsg's format.

    No user can add such a line to /dev/kmsg, since it escapes newlines in messages.
    """
    return re.compile(rf"\n(?!{_KMSG_LINE})").search(log, offset) is not None


def _matched_parts(records: list[Record]) -> list[Record]:
    """Return the matched part of each record, between blanked copies of the first and last."""
    matches = ((record, classify(record.text)) for record in records if record.text)
    kept = [replace(record, text=match.text) for record, match in matches if match]
    return [replace(records[0], text=""), *kept, replace(records[-1], text="")]


def _candidate_lines(log: str, offset: int) -> Iterator[str]:
    """Return the lines that contain a driver's keyword.

    Searching the entire text at once is many times faster than going line by line.
    """
    spans = set()
    for word in {word for driver in drivers() for word in driver.words}:
        end = offset
        while (position := log.find(word, end)) >= 0:
            end = log.find("\n", position)
            end = len(log) if end < 0 else end
            spans.add((log.rfind("\n", 0, position) + 1, end))
    return (log[start:end] for start, end in sorted(spans) if end - start <= MAX_LINE_LENGTH)
