"""Parses `scontrol show config`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from preflight.scheduler.protocol import SchedulerError

# From 24.05 on, a key that may be repeated is numbered: `Prolog[0]`.
_LINE = re.compile(r"^(\w+)(?:\[\d+\])? *= *(.*?) *$", re.M)
UNLIMITED_SECONDS = 65534


@dataclass(frozen=True)
class SlurmConfig:
    """Implements `SchedulerConfig` over the values of each key that is set."""

    entries: Mapping[str, list[str]]

    def values(self, key: str) -> list[str]:
        return self.entries.get(key, [])

    def words(self, key: str) -> list[str]:
        """Return the options in a key's comma-separated values."""
        return [word.strip() for value in self.values(key) for word in value.split(",")]

    def has(self, key: str, word: str) -> bool:
        return word.lower() in map(str.lower, self.words(key))

    def name(self, key: str) -> str:
        """Return the name in a value such as `slurm(2000)`."""
        return next(iter(self.names(key)), "")

    def names(self, key: str) -> list[str]:
        return [value.partition("(")[0] for value in self.values(key)]

    def seconds(self, key: str) -> int | None:
        found = re.match(r"\d{1,9}", self.name(key))
        return int(found[0]) if found and int(found[0]) < UNLIMITED_SECONDS else None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.name("SLURM_VERSION"))[:2]))


def parse_config(output: str) -> SlurmConfig:
    """Parse what `scontrol show config` printed."""
    entries = defaultdict(list)
    for key, value in _LINE.findall(output):
        if value not in ("", "(null)"):
            entries[key].append(value)
    if "SlurmUser" not in entries:  # otherwise a key that was not parsed would seem unset
        raise SchedulerError("cannot parse the output of `scontrol show config`")
    return SlurmConfig(dict(entries))
