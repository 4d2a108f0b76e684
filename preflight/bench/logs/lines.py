"""Takes off what terminals, launchers and log collectors put around a program's lines."""

import re
from collections import defaultdict

from preflight.model.text import strip_colours

LONGEST_LINE = 1000  # no line of these tools comes near it
NUMBER = r"\d{1,18}(?:\.\d+)?(?:e-\d\d|e\+0\d)?"

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T ]|(?:[A-Z][a-z]{2} +){1,2}\d\d? "
_STAMP = rf"\[?(?:{_DATE})?{_CLOCK}(?: \d{{4}})?\]?:?(?: std(?:out|err) [FP])?(?![\d:])"
_PREFIX = re.compile(
    rf"""\s*(?:(?-x:{_STAMP})
    | \[\ *\d+\.\d+\]                            # seconds since the start
    | \[(?P<tag>[^\]]*)\](?:<std\w+>)?:?         # mpirun, torchrun, kubectl
    | (?P<name>[\w.-]+)(?::|\ +\|)(?=[\s\#]|$)   # srun, pdsh, clush, compose
    | >                                          # quoted in a ticket
    )""",
    re.X | re.A,
)
_TABLE_OR_START = re.compile(r"busbw|nThread|#bytes|Dual-port")


def bare(line: str) -> str:
    """The line as the program printed it, without indentation."""
    place = 0
    while prefix := _PREFIX.match(line, place):
        place = prefix.end()
    return line[place:].strip()


def streams(text: str) -> dict[str, list[str]]:
    """The lines by who printed them, if several ran a test each, as under pdsh.

    Otherwise they stay together, since one rank prints the table and any may print the error.
    """
    lines = [line[:LONGEST_LINE] for line in strip_colours(text).replace("\0", "").splitlines()]
    speakers = {_label(line) for line in lines if _TABLE_OR_START.search(line)}
    if len(speakers) <= 1:
        return {next(iter(speakers), ""): lines}
    by_label = defaultdict(list)
    for line in lines:
        by_label[_label(line)].append(line)
    if "" in speakers:  # then a word before a colon may be the program's own
        by_label[""] = [line for line in lines if _label(line) not in speakers - {""}]
        return {label: by_label[label] for label in sorted(speakers)}
    return by_label


def host_of(label: str) -> str | None:
    """The label, if it is a host's name and not a rank's number or tag."""
    is_name = re.fullmatch(r"[A-Za-z][\w.-]*", label, re.A)
    return label if is_name and label.lower() not in ("info", "debug", "stdout") else None


def _label(line: str) -> str:
    place = 0
    while prefix := _PREFIX.match(line, place):
        if prefix["name"] or prefix["tag"]:
            return prefix["name"] or f"[{prefix['tag']}]"
        place = prefix.end()
    return ""
