"""Parses saved kernel logs: dmesg, journalctl and syslog, with any prefix that a tool added."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from typing import Any

from preflight.checks.kernel.events import (
    ISO_DATE,
    KERNEL_PRIORITIES,
    KMSG,
    MAX_LINE_LENGTH,
    NAMED_DATE,
    SINCE_BOOT,
    Record,
    find_message,
    parse_kmsg_line,
)
from preflight.machine.missing_readings import Gap, GapError

_EPOCH = datetime.fromtimestamp(0, timezone.utc)
_MAX_JSON_ENTRY = 1 << 16

# Text that precedes only kernel messages: syslog's tag, and each of dmesg's time formats.
_KERNEL_MARKER = (
    r"(?:\bkernel(?:\[\d+\])?(?::| -(?: -)*)(?!\S)"
    r"|\[ *\+?\d+[.,]\d{6}[ <>\d.]*\]"
    r"|\[[^][]{4,30} \d\d:\d\d:\d\d \d{4}\]"
    r"|T\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d"
    r"|\b\d+,\d+,\d+,[-c+][^;\s]*;"
    r"|<[0-7]>(?=[\[A-Za-z])(?!\w{3} +\d)|\bkern +:\w+ *: )"
    r"(?: ?\[ *[TC]\d+\])?"
)
_HEADER = re.compile(rf".{{0,200}}?{_KERNEL_MARKER}(?: *(?:[\w.:-]+ )?{_KERNEL_MARKER})*", re.ASCII)
# Signs of a user-space line: a non-kernel priority or facility, or a program's tag. A console
# server's tag does not count, and is recognised by the kernel time stamp that follows it.
_USER_SPACE = re.compile(
    r"<(?:[89]|\d{2,4})>(?:\[|$)"
    r"|\b(?:user|daemon|auth|syslog|local\d) *:[a-z]+ *: "
    r"|(?:(?<!kernel)\[\d+\]|:\d\d\S* [\w.-]+ (?!kernel)[\w./@()-]+): (?!.*\[ *\d+\.\d+\])"
)
_STAMPS = [
    re.compile(rf".*(?P<stamp>{stamp})")  # the last one, since a log collector's comes first
    for stamp in (ISO_DATE, NAMED_DATE, r"(?<=[\[ ])\d+[.,]\d+(?= *[\]<])|\b\d{10}\.\d+")
]
_HOST = re.compile(
    r".*(?<!\S)([\w.-]+) kernel\b"  # syslog
    r"| *(?!kern)([\w.-]+): "  # pdsh, srun
    r"|\[\d+,(\d+)\]<stdout>"  # mpirun
    r"|[\[ ]*(?!kern)([A-Za-z][\w./-]*)[\]:|\s]+\["  # grep -r, and others
)
# The headings that dshbak, tail and ansible put above each host's lines.
_HEADING = re.compile(r"^(?:-{5,}\n(\S+).*\n-{5,}|==> (\S+) <==|(\S+) \| [A-Z]+ \| rc=0 >>)$", re.M)
_BEFORE_A_STAMP = re.compile(r"(?=\[ *\d+\.\d{6}\])")


def parse_saved_log(log: str) -> list[Record]:
    """Return the kernel's records by host, oldest first, with text only where a rule matches."""
    records = list(_parse_lines(_split_lines(log)))
    names = {record.host for record in records} - {""}
    # n001.example and n001 are the same host.
    hosts = {name: short if (short := name.partition(".")[0]) in names else name for name in names}
    if len(set(hosts.values())) < 2:  # early in a boot, even the only host has no name
        hosts = {}
    by_host = defaultdict(list)
    for record in records:
        host = hosts.get(record.host, "")
        by_host[host].append(Record(record.text, record.stamp, host=host))
    return [record for host_records in by_host.values() for record in _oldest_first(host_records)]


def _split_lines(log: str) -> Iterable[str]:
    """Split a log into lines of text, whether it is text, JSON or a journal export."""
    if log.startswith("__CURSOR="):
        fields = (re.findall(r"^(\w+)=(.*)", entry, re.M) for entry in log.split("\n\n"))
        return _structured_lines(map(dict, fields))
    if re.match(r'[\s\[]*\{\s*"', log):
        return _structured_lines(_json_objects(log))
    return _text_lines(log)


def _text_lines(log: str) -> Iterator[str]:
    """Yield one line for each record. Lines under a host's heading get that host as a prefix."""
    label, start = "", 0
    for heading in (*_HEADING.finditer(log), None):
        for line in log[start : heading and heading.start()].split("\n"):
            # Line ends get lost or escaped, so one line may hold several records.
            prefix, *records = _BEFORE_A_STAMP.split(line)
            if len(records) > 1:
                prefix = prefix[:200]
            for record in records or [""]:
                yield label + prefix + record
        if heading:
            host = re.sub(r"[^\w.-]", "_", heading[heading.lastindex or 0])
            label, start = f"{host}: ", heading.end()


def _json_objects(log: str) -> Iterator[dict[str, Any]]:
    """Yield JSON objects one by one, so that a truncated or very large file can still be read."""
    decoder = json.JSONDecoder()
    opening = re.compile(r'\{\s*"(?!dmesg")')
    position = 0
    while found := opening.search(log, position):
        try:
            entry, length = decoder.raw_decode(log[found.start() : found.start() + _MAX_JSON_ENTRY])
            yield entry
        except json.JSONDecodeError as error:
            length = max(error.pos, 1)
        except (RecursionError, ValueError):
            length = _MAX_JSON_ENTRY
        position = found.start() + length


def _structured_lines(entries: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Format journalctl and `dmesg --json` entries as syslog lines, and other entries as text."""
    for entry in entries:
        try:
            header, message = _journal_entry(entry) if "MESSAGE" in entry else _dmesg_entry(entry)
        except (ValueError, LookupError, TypeError, OverflowError):
            header = ""
            message = "\n".join(value for value in entry.values() if isinstance(value, str))
        yield from (header + line for line in message.split("\n"))


def _journal_entry(entry: dict[str, Any]) -> tuple[str, str]:
    time = _EPOCH + timedelta(microseconds=int(entry["__REALTIME_TIMESTAMP"]))
    program, message = entry.get("SYSLOG_IDENTIFIER", "program"), entry["MESSAGE"]
    is_kernel = entry.get("_TRANSPORT", program) == "kernel"
    tag = "kernel" if is_kernel and int(entry.get("SYSLOG_FACILITY", 0)) == 0 else f"{program}[0]"
    if isinstance(message, list):  # the journal gives unprintable text as a list of bytes
        message = bytes(message).decode(errors="replace")
    return f"{time.isoformat()} {entry.get('_HOSTNAME', 'localhost')} {tag}: ", str(message)


def _dmesg_entry(entry: dict[str, Any]) -> tuple[str, str]:
    time, message = entry.get("time", ""), str(entry["msg"])
    is_kernel = entry["fac"] == "kern" if "fac" in entry else entry["pri"] in KERNEL_PRIORITIES
    stamp = time if isinstance(time, str) else f"{time:.6f}"
    return f"[{stamp}] kernel: ", message if is_kernel else ""


def _parse_lines(lines: Iterable[str]) -> Iterator[Record]:
    """Yield a record for each line that the kernel wrote."""
    last, is_from_user_space = Record(""), False
    for number, line in enumerate(lines, 1):
        header = _HEADER.match(line)
        if len(line) > MAX_LINE_LENGTH:
            if header and not _USER_SPACE.search(header[0]):
                why = f"line {number} is too long to be a kernel message"
                fix = "Save the log again, with one message on each line."
                raise GapError(Gap("unreadable", "the kernel log", why, fix, action="none"))
            continue
        if header or not line[:1].isspace():
            is_from_user_space = bool(re.search(r"(?<!kernel)\[\d+\]: ", line))
        elif is_from_user_space:  # a continuation line of that program's message
            continue
        end = header.end() if header else 0
        start = find_message(line, end)
        if start is not None and header and " " in line[end:start].strip():
            start = None  # another message quotes it
        if not header and start is None:
            continue
        text = "" if start is None else line[start:].rstrip()
        if record := _parse_record(line[: end if start is None else start], text):
            if not header:  # a message's second line has no header of its own
                record = Record(text, record.stamp or last.stamp, host=record.host or last.host)
            last = record
            yield record


def _parse_record(header: str, text: str) -> Record | None:
    """Take the time and host from a line's header. Return None if it is from user space."""
    kmsg = re.search(rf"\b{KMSG}", header, re.ASCII)
    if _USER_SPACE.search(header) or (kmsg and int(kmsg["priority"]) not in KERNEL_PRIORITIES):
        return None
    stamps = (found["stamp"] for stamp in _STAMPS if (found := stamp.match(header)))
    kmsg_record = kmsg and parse_kmsg_line(kmsg[0])
    host_match = _HOST.match(header)
    host = host_match[host_match.lastindex or 0] if host_match else ""
    if host.startswith("localhost"):
        host = ""
    return Record(text, kmsg_record.stamp if kmsg_record else next(stamps, ""), host=host)


def _oldest_first(records: list[Record]) -> list[Record]:
    """Sort one host's records. The order tells whether a recovery or a reboot followed a fault."""
    steps = [later.seconds_since(earlier) or 0 for earlier, later in pairwise(records)]
    if sum(step < 0 for step in steps) > sum(step > 0 for step in steps):  # saved newest first
        records = records[::-1]
    times = [record.seconds_since(records[0]) for record in records]
    back = [new.time for old, new in pairwise(records) if (new.seconds_since(old) or 0) < -1]
    # A clock that goes back to zero shows a reboot, and then the log's own order is right.
    are_reboots = all(time and time[0] == SINCE_BOOT and time[1] < 1 for time in back)
    if None in times or (back and are_reboots):
        return records
    return [records[i] for i in sorted(range(len(records)), key=lambda i: times[i] or 0)]
