"""Loads the rules that grade the kernel's messages, from the TOML files in this folder.

Each file has `[[driver]]` tables, tried in order:

    area     the check that reports it: kernel.AREA
    words    keywords; a line that contains none of them is skipped
    prefix   a pattern for what the driver prints before every message
    skip     a pattern for what may come between the prefix and a message
    example  an example of the prefix

Each driver has `[[driver.rule]]` tables, of which the first to match counts:

    severity      a `Severity`
    meaning       a short label for the finding; {code} is replaced by the group of that name
    remedy        a key of the file's `[remedies]`, for a rule that can warn or fail
    source        the source file that prints it, in Linux 5.10 to 7.2 or NVIDIA's driver 595
    messages      pairs of a pattern and an example, which the tests read
    until         the meanings of the lines that show a recovery
    unless_after  the meaning of a line after which this one is ignored

Each entry of `[remedies]` is a pair of an action and its text, as in a `Remedy`.

In a pattern, {word} stands for that entry of `FRAGMENTS` or of the file's `[fragments]`. The group
`part` names the device, and `name` gives its other name. A line's priority is no guide: drivers
log fatal messages as `info`, and any user can provoke an `err`.

A snapshot stores all the text that a pattern matches. So a pattern must end before any process
name, or match the name with {process}, which is removed. A user can choose any 15 characters as a
process name, so a fatal pattern must need more than that.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any

from preflight.model.remedy import Remedy
from preflight.model.toml_files import tomllib

# The PCI core and the RDMA core print under a driver's name, so their files come before its own.
FILES = ("pcie", "amdgpu", "nvidia", "nic", "storage", "host")
PROCESS = r"pid=[^,]*, (?:name=.{0,15}, )?|\(pid \d+\): ?|\[pid:\d+\]|(?<=INFO: task ).{0,32}:\d+ "
_NO_PROCESS = r"(?!\b(?:[Pp]roc(?:ess)?|[Cc]omm|pid|PID|task|thread|client|name)\b)"
ERROR_WORD = r"(?:[Ff]ail|ERROR|[Ee]rror|timeout|timed out|[Uu]nable|\bhang|stuck)"
FRAGMENTS = {
    "error_word": ERROR_WORD,
    "pci": r"(?P<part>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)",
    "process": f"(?:{PROCESS})?",
    "text": f"(?:{_NO_PROCESS}.){{1,160}}",  # up to whatever introduces a process's name
    "tags": rf"(?:(?:{_NO_PROCESS}.){{0,80}}?[ \]}}(])??",  # a function's name, a die's number
}

# The meanings that code looks for. They must equal those in the rule files.
DPC_CONTAINED = "link shut down by PCIe error containment (DPC)"
LINK_DOWN = "link down"
RESETS = ("GPU reset", "GPU reset succeeded")

NO_REMEDY = Remedy("none", "")  # of a rule that can neither warn nor fail


class Severity(Enum):
    """How serious a message is, from most to least."""

    FATAL = "fatal"  # fails the part
    OUTAGE = "outage"  # fatal while it lasts, but it often ends by itself
    LASTING = "lasting"  # warns until the next boot
    WARN = "warn"  # warns for some hours
    NOISE = "noise"  # warns only if it keeps repeating
    UNKNOWN = "unknown"  # any other message of a driver; warns after even more repeats
    JOB = "job"  # caused by an application; listed, but not a problem
    HARMLESS = "harmless"  # not even listed
    DETAIL = "detail"  # adds to the line before it
    BOOT = "boot"  # marks the start of a boot


@dataclass(frozen=True)
class Rule:
    """One message pattern and its grading. The module's docstring describes the fields."""

    area: str
    severity: Severity
    meaning: str
    remedy: Remedy
    source: str
    pattern: str
    example: str
    until: tuple[str, ...]
    unless_after: str | None


@dataclass(frozen=True, eq=False)
class Driver:
    """The rules for the messages that share one prefix."""

    words: tuple[str, ...]
    prefix: str
    skip: str
    rules: tuple[Rule, ...]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """All of the driver's rules as one pattern. An empty group marks the end of each rule."""
        known: list[str] = []
        catch_all: list[str] = []
        for index, rule in enumerate(self.rules):
            branches = catch_all if rule.severity is Severity.UNKNOWN else known
            branches.append(f"{rule.pattern}(?P<rule{index}>)")
        messages = "|".join([f"{self.skip}(?:{'|'.join(known)})", *catch_all])
        combined = rf"(?<!\w){self.prefix}(?:{messages})"
        suffixes = count()  # a group's name may be used only once, so each gets a number
        numbered = re.sub(r"(\?P<[a-z]+)>", lambda group: f"{group[1]}_{next(suffixes)}>", combined)
        return re.compile(numbered)

    def matched_rule(self, match: re.Match[str]) -> tuple[Rule, dict[str, str]]:
        """Return the rule that matched, and the text of its named groups."""
        groups = {name.partition("_")[0]: text for name, text in match.groupdict().items() if text}
        return self.rules[int(str(match.lastgroup).removeprefix("rule"))], groups


@cache
def drivers() -> tuple[Driver, ...]:
    """Load the drivers of all rule files, in the order in which they are tried."""
    files = (Path(__file__).with_name(f"{name}.toml").read_text("utf-8") for name in FILES)
    return tuple(driver for text in files for driver in _parse_drivers(tomllib.loads(text)))


def _parse_drivers(file: dict[str, Any]) -> Iterator[Driver]:
    fragments = FRAGMENTS | file.get("fragments", {})

    def expand(pattern: str) -> str:
        return re.sub(r"\{([a-z_]+)\}", lambda name: expand(fragments[name[1]]), pattern)

    for driver in file["driver"]:
        rules = tuple(
            Rule(
                area=driver["area"],
                severity=Severity(rule["severity"]),
                meaning=rule["meaning"],
                remedy=Remedy(*file["remedies"][rule["remedy"]]) if "remedy" in rule else NO_REMEDY,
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
