"""Loads the rules that grade the kernel's messages, from the TOML files in this folder.

Each file has `[[driver]]` tables, tried in order:

    area     the check that reports it: kernel.AREA
    words    a line that holds none of them is never looked at
    prefix   a pattern for what the driver prints before every message
    skip     a pattern for what may stand between that and a message
    example  an example of the prefix

Each driver has `[[driver.rule]]` tables, of which the first to match counts:

    severity      a `Severity`
    meaning       a few words for the finding; {code} is the pattern's group of that name
    remedy        a key of the file's `[remedies]`, for a rule that can warn or fail
    source        the file that prints it, in Linux 5.10 to 7.2 or NVIDIA's driver 595
    messages      pairs of a pattern and an example, which the tests read
    until         the meanings of the lines that end it
    unless_after  the meaning of a line that excuses it

In a pattern, {word} stands for that entry of `FRAGMENTS` or of the file's `[fragments]`. The group
`part` names the device, and `name` gives its other name. A line's priority is no guide: drivers
log fatal messages as `info`, and any user can provoke an `err`.

A snapshot keeps all that a pattern matches, so a pattern ends before any process's name, or takes
it with {process}, which is cut out. A fatal one needs more than the 15 characters of such a name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

from preflight.model.toml_files import tomllib

# The PCI core and the RDMA core print under a driver's name, so their files come before its own.
FILES = ("pcie", "amdgpu", "nvidia", "nic", "storage", "host")
PROCESS = r"pid=[^,]*, (?:name=.{0,15}, )?|\(pid \d+\): ?|\[pid:\d+\]|(?<=INFO: task ).{0,32}:\d+ "
_NO_PROCESS = r"(?!\b(?:[Pp]roc(?:ess)?|[Cc]omm|pid|PID|task|thread|client|name)\b)"
COMPLAINT = r"(?:[Ff]ail|ERROR|[Ee]rror|timeout|timed out|[Uu]nable|\bhang|stuck)"
FRAGMENTS = {
    "complaint": COMPLAINT,
    "pci": r"(?P<part>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)",
    "process": f"(?:{PROCESS})?",
    "text": f"(?:{_NO_PROCESS}.){{1,160}}",  # up to whatever introduces a process's name
    "tags": rf"(?:(?:{_NO_PROCESS}.){{0,80}}?[ \]}}(])??",  # a function's name, a die's number
}

# Meanings that code looks for.
CONTAINED, LINK_DOWN, RESETS = "link shut down by DPC", "link down", ("reset", "reset succeeded")


class Severity(Enum):
    FATAL = "fatal"
    OUTAGE = "outage"  # fatal while it lasts, but it often ends by itself
    LASTING = "lasting"  # warns until the next boot
    WARN = "warn"  # for some hours
    NOISE = "noise"  # warns only when it keeps coming
    UNKNOWN = "unknown"  # any other message of that driver; likewise, but it takes more of them
    JOB = "job"  # an application's doing, which is listed but is no problem
    HARMLESS = "harmless"  # not even listed
    DETAIL = "detail"  # says more about the line before it
    BOOT = "boot"


@dataclass(frozen=True)
class Rule:
    area: str
    severity: Severity
    meaning: str
    remedy: str
    source: str
    pattern: str
    example: str
    until: tuple[str, ...]
    unless_after: str | None


@dataclass(frozen=True, eq=False)
class Driver:
    words: tuple[str, ...]
    prefix: str
    skip: str
    rules: tuple[Rule, ...]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """All its rules in one, which `rule_of` tells apart by an empty group at each one's end."""
        known: list[str] = []
        others: list[str] = []
        for index, rule in enumerate(self.rules):
            branches = others if rule.severity is Severity.UNKNOWN else known
            branches.append(f"{rule.pattern}(?P<rule{index}>)")
        messages = "|".join([f"{self.skip}(?:{'|'.join(known)})", *others])
        whole = rf"(?<!\w){self.prefix}(?:{messages})"
        serial = count()  # a group's name may be used only once
        return re.compile(re.sub(r"(\?P<[a-z]+)>", lambda g: f"{g[1]}_{next(serial)}>", whole))

    def rule_of(self, match: re.Match[str]) -> tuple[Rule, dict[str, str]]:
        """Return the rule that matched, and the text of its named groups."""
        groups = {name.partition("_")[0]: text for name, text in match.groupdict().items() if text}
        return self.rules[int(str(match.lastgroup).removeprefix("rule"))], groups


@cache
def drivers() -> tuple[Driver, ...]:
    files = (Path(__file__).with_name(f"{name}.toml").read_text("utf-8") for name in FILES)
    return tuple(driver for text in files for driver in _drivers_in(tomllib.loads(text)))


@cache
def recoveries() -> frozenset[str]:
    """Return the meanings of the lines that end an event."""
    return frozenset(end for driver in drivers() for rule in driver.rules for end in rule.until)


def _drivers_in(file: dict[str, Any]) -> Iterator[Driver]:
    fragments = FRAGMENTS | file.get("fragments", {})

    def expand(pattern: str) -> str:
        return re.sub(r"\{([a-z_]+)\}", lambda name: expand(fragments[name[1]]), pattern)

    for driver in file["driver"]:
        rules = tuple(
            Rule(
                area=driver["area"],
                severity=Severity(rule["severity"]),
                meaning=rule["meaning"],
                remedy=file["remedies"][rule["remedy"]] if "remedy" in rule else "",
                source=rule["source"],
                pattern=f"(?:{expand(pattern)})",
                example=driver["example"] + example,
                until=tuple(rule.get("until", ())),
                unless_after=rule.get("unless_after"),
            )
            for rule in driver["rule"]
            for pattern, example in rule["messages"]
        )
        prefix, skip = expand(driver["prefix"]), expand(driver.get("skip", ""))
        yield Driver(tuple(driver["words"]), prefix, skip, rules)
