"""Reads a saved log: finds the kernel's message in each line, whatever was put before it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from typing import Any

from preflight.checks.kernel.events import LONGEST_LINE, find_message
from preflight.checks.kernel.records import (
    ISO_DATE,
    KERNEL_PRIORITIES,
    KMSG,
    NAMED_DATE,
    SINCE_BOOT,
    Record,
    from_kmsg,
)
from preflight.machine.readings import Gap, GapError

_EPOCH = datetime.fromtimestamp(0, timezone.utc)
_LONGEST_ENTRY = 1 << 16

# What only stands before a kernel's message: syslog's tag, and each way that dmesg gives the time.
_MARK = (
    r"(?:\bkernel(?:\[\d+\])?(?::| -(?: -)*)(?!\S)"
    r"|\[ *\+?\d+[.,]\d{6}[ <>\d.]*\]"
    r"|\[[^][]{4,30} \d\d:\d\d:\d\d \d{4}\]"
    r"|T\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d"
    r"|\b\d+,\d+,\d+,[-c+][^;\s]*;"
    r"|<[0-7]>(?=[\[A-Za-z])(?!\w{3} +\d)|\bkern +:\w+ *: )"
    r"(?: ?\[ *[TC]\d+\])?"
)
_HEADER = re.compile(rf".{{0,200}}?{_MARK}(?: *(?:[\w.:-]+ )?{_MARK})*", re.ASCII)
# A priority or a facility that is not the kernel's, or a program's tag. But a console server's tag
# is followed by the kernel's own stamp.
_USER_SPACE = re.compile(
    r"<(?:[89]|\d{2,4})>(?:\[|$)"
    r"|\b(?:user|daemon|auth|syslog|local\d) *:[a-z]+ *: "
    r"|(?:(?<!kernel)\[\d+\]|:\d\d\S* [\w.-]+ (?!kernel)[\w./@()-]+): (?!.*\[ *\d+\.\d+\])"
)
_STAMPS = [
    re.compile(rf".*(?P<stamp>{stamp})")  # the last, since a collector's comes before the kernel's
    for stamp in (ISO_DATE, NAMED_DATE, r"(?<=[\[ ])\d+[.,]\d+(?= *[\]<])|\b\d{10}\.\d+")
]
_HOST = re.compile(
    r".*(?<!\S)([\w.-]+) kernel\b"  # syslog
    r"| *(?!kern)([\w.-]+): "  # pdsh, srun
    r"|\[\d+,(\d+)\]<stdout>"  # mpirun
    r"|[\[ ]*(?!kern)([A-Za-z][\w./-]*)[\]:|\s]+\["  # grep -r, and others
)
# What dshbak, tail and ansible put above each host's lines.
_HEADING = re.compile(r"^(?:-{5,}\n(\S+).*\n-{5,}|==> (\S+) <==|(\S+) \| [A-Z]+ \| rc=0 >>)$", re.M)
_BEFORE_A_STAMP = re.compile(r"(?=\[ *\d+\.\d{6}\])")


def read_saved(log: str) -> list[Record]:
    """Return the kernel's records, by host and oldest first. Only those a rule knows have text."""
    records, by_host = list(_records(_lines(log))), defaultdict(list)
    named = {record.host for record in records} - {""}
    hosts = {name: short if (short := name.partition(".")[0]) in named else name for name in named}
    if len(set(hosts.values())) < 2:  # early in a boot, even the only host has no name
        hosts = {}
    for record in records:
        host = hosts.get(record.host, "")
        by_host[host].append(Record(record.text, record.stamp, host=host))
    return [record for theirs in by_host.values() for record in _oldest_first(theirs)]


def _lines(log: str) -> Iterable[str]:
    """Flatten the structured forms, and give each line under a host's heading that host."""
    if log.startswith("__CURSOR="):
        fields = (re.findall(r"^(\w+)=(.*)", entry, re.M) for entry in log.split("\n\n"))
        return _flattened(map(dict, fields))
    if re.match(r'[\s\[]*\{\s*"', log):
        return _flattened(_json_objects(log))
    return _labelled(log)


def _labelled(log: str) -> Iterator[str]:
    label, start = "", 0
    for heading in (*_HEADING.finditer(log), None):
        for line in log[start : heading and heading.start()].split("\n"):
            prefix, *records = _BEFORE_A_STAMP.split(line)  # line ends get lost, or escaped
            yield from (
                label + prefix[: 200 if records[1:] else None] + each for each in records or [""]
            )
        if heading:
            host = re.sub(r"[^\w.-]", "_", heading[heading.lastindex or 0])
            label, start = f"{host}: ", heading.end()


def _json_objects(log: str) -> Iterator[dict[str, Any]]:
    """One by one, so that a file that is cut short or is very large still reads."""
    decoder, opening, place = json.JSONDecoder(), re.compile(r'\{\s*"(?!dmesg")'), 0
    while found := opening.search(log, place):
        try:
            entry, length = decoder.raw_decode(log[found.start() : found.start() + _LONGEST_ENTRY])
            yield entry
        except json.JSONDecodeError as error:
            length = max(error.pos, 1)
        except (RecursionError, ValueError):
            length = _LONGEST_ENTRY
        place = found.start() + length


def _flattened(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Write entries of journalctl and `dmesg --json` as syslog would, and any other's as text."""
    for entry in entries:
        try:
            header, message = _journal_entry(entry) if "MESSAGE" in entry else _dmesg_entry(entry)
        except (ValueError, LookupError, TypeError, OverflowError):
            header, message = "", "\n".join(v for v in entry.values() if isinstance(v, str))
        yield from (header + line for line in message.split("\n"))


def _journal_entry(entry: dict[str, Any]) -> tuple[str, str]:
    time = _EPOCH + timedelta(microseconds=int(entry["__REALTIME_TIMESTAMP"]))
    program, message = entry.get("SYSLOG_IDENTIFIER", "program"), entry["MESSAGE"]
    is_kernel = entry.get("_TRANSPORT", program) == "kernel"
    tag = "kernel" if is_kernel and int(entry.get("SYSLOG_FACILITY", 0)) == 0 else f"{program}[0]"
    if isinstance(message, list):  # how the journal gives what is not printable
        message = bytes(message).decode(errors="replace")
    return f"{time.isoformat()} {entry.get('_HOSTNAME', 'localhost')} {tag}: ", str(message)


def _dmesg_entry(entry: dict[str, Any]) -> tuple[str, str]:
    time, message = entry.get("time", ""), str(entry["msg"])
    is_kernel = entry["fac"] == "kern" if "fac" in entry else entry["pri"] in KERNEL_PRIORITIES
    stamp = time if isinstance(time, str) else f"{time:.6f}"
    return f"[{stamp}] kernel: ", message if is_kernel else ""


def _records(lines: Iterable[str]) -> Iterator[Record]:
    last, is_a_programs = Record(""), False
    for number, line in enumerate(lines, 1):
        header = _HEADER.match(line)
        if len(line) > LONGEST_LINE:
            if header and not _USER_SPACE.search(header[0]):
                why = f"line {number} is longer than any message of the kernel's"
                raise GapError(Gap("unreadable", "the kernel log", why, "Restore its line ends."))
            continue
        if header or not line[:1].isspace():
            is_a_programs = bool(re.search(r"(?<!kernel)\[\d+\]: ", line))
        elif is_a_programs:  # the rest of its message
            continue
        end = header.end() if header else 0
        start = find_message(line, end)
        if start is not None and header and " " in line[end:start].strip():
            start = None  # another message quotes it
        if not header and start is None:
            continue
        before, text = (line[:end], "") if start is None else (line[:start], line[start:].rstrip())
        if record := _record(before, text):
            # A message's second line has no header of its own.
            last = record if header else _continued(last, record)
            yield last


def _continued(first: Record, record: Record) -> Record:
    return Record(record.text, record.stamp or first.stamp, host=record.host or first.host)


def _record(header: str, text: str) -> Record | None:
    kmsg = re.search(rf"\b{KMSG}", header, re.ASCII)
    if _USER_SPACE.search(header) or (kmsg and int(kmsg["priority"]) not in KERNEL_PRIORITIES):
        return None
    stamps = (found["stamp"] for stamp in _STAMPS if (found := stamp.match(header)))
    numbered = kmsg and from_kmsg(kmsg[0])
    named = _HOST.match(header)
    host = named[named.lastindex or 0] if named else ""
    host = "" if host.startswith("localhost") else host
    return Record(text, numbered.stamp if numbered else next(stamps, ""), host=host)


def _oldest_first(records: list[Record]) -> list[Record]:
    """The order decides whether a fault came before a recovery or a reboot, or after it."""
    if sum(_sign(b.since(a) or 0) for a, b in pairwise(records)) < 0:
        records = records[::-1]
    times = [record.since(records[0]) for record in records]
    setbacks = [b.time for a, b in pairwise(records) if (b.since(a) or 0) < -1]
    is_several_boots = all(time and time[0] == SINCE_BOOT and time[1] < 1 for time in setbacks)
    if None in times or (setbacks and is_several_boots):
        return records
    return [records[i] for i in sorted(range(len(records)), key=lambda i: times[i] or 0)]


def _sign(number: float) -> int:
    return (number > 0) - (number < 0)
