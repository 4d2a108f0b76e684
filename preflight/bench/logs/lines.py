"""Strips the prefixes that terminals, launchers and log collectors add to a program's lines."""

import re
from collections import defaultdict

from preflight.model.decoding import strip_colours

MAX_LINE_LENGTH = 1000  # no line of these tools comes near it
NUMBER = r"\d{1,18}(?:\.\d+)?(?:e-\d\d|e\+0\d)?"

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2} +){1,2}\d\d? "
_TIMESTAMP = rf"\[?(?:{_DATE})?{_CLOCK}(?: \d{{4}})?\]?:?(?: std(?:out|err) [FP])?(?![\d:])"
_PREFIX = re.compile(
    rf"""\s*(?:(?-x:{_TIMESTAMP})
    | \[\ *\d+\.\d+\]                            # seconds since the start
    | \[(?P<tag>[^\]]*)\](?:<std\w+>)?:?         # mpirun, torchrun, kubectl
    | (?P<name>[\w.-]+)(?::|\ +\|)(?=[\s\#]|$)   # srun, pdsh, clush, compose
    | >                                          # quoted in a ticket
    )""",
    re.X | re.A,
)
_TABLE_OR_START = re.compile(r"busbw|nThread|#bytes|Dual-port")


def strip_prefixes(line: str) -> str:
    """Return the line as the program printed it, without indentation."""
    position = 0
    while prefix := _PREFIX.match(line, position):
        position = prefix.end()
    return line[position:].strip()


def split_by_source(text: str) -> dict[str, list[str]]:
    """Group the lines by their prefix, if several hosts each ran a test, as under pdsh.

    Otherwise they stay together, since one rank prints the table and any rank may print the error.
    """
    lines = [line[:MAX_LINE_LENGTH] for line in strip_colours(text).replace("\0", "").splitlines()]
    sources = {_source_label(line) for line in lines if _TABLE_OR_START.search(line)}
    if len(sources) <= 1:
        return {next(iter(sources), ""): lines}
    by_label = defaultdict(list)
    for line in lines:
        by_label[_source_label(line)].append(line)
    if "" in sources:  # with an unlabelled run, a word before a colon may be the program's own
        by_label[""] = [line for line in lines if _source_label(line) not in sources - {""}]
        return {label: by_label[label] for label in sorted(sources)}
    return by_label


def host_from_label(label: str) -> str | None:
    """Return the label if it is a host name, and None if it is a rank's number or a tag."""
    is_name = re.fullmatch(r"[A-Za-z][\w.-]*", label, re.A)
    return label if is_name and label.lower() not in ("info", "debug", "stdout") else None


def _source_label(line: str) -> str:
    """Return the host name or rank tag in a line's prefixes, or an empty string."""
    position = 0
    while prefix := _PREFIX.match(line, position):
        if prefix["name"] or prefix["tag"]:
            return prefix["name"] or f"[{prefix['tag']}]"
        position = prefix.end()
    return ""
