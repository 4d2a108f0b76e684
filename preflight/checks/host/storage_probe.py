"""Reads the free space and the mount of each file system that jobs need.

Each is read in a child process, because a dead network mount never answers.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, parsed

LOCAL_PATHS = ("/", "/tmp", "/dev/shm")
STAT_TIMEOUT_SECONDS = 10
EXCERPT_HEADER = "# type and read-only flag of the mounts that were asked about\n"
NOT_IN_SNAPSHOT = Gap(
    "absent", "this mount", "is not in the snapshot", "Take a new snapshot with this profile."
)


@dataclass(frozen=True)
class Space:
    """The size of a file system, and how much of it is free."""

    total_bytes: int
    free_bytes: int
    free_files: int | None  # None where the file system has no fixed number


@dataclass(frozen=True)
class Mount:
    """A mount's file system type, and whether it is read-only."""

    kind: str
    read_only: bool


@dataclass(frozen=True)
class Filesystem:
    """The file system at one path."""

    mount: Reading[Mount | None]  # None if the path is not itself a mount point
    space: Reading[Space]
    error: str | None = None  # the kernel's error, such as "Stale file handle"


def probe_filesystems(
    machine: Machine, required: Collection[str]
) -> dict[str, Reading[Filesystem]]:
    """Read the local file systems and the `required` mounts, by path."""
    paths = list(dict.fromkeys([*LOCAL_PATHS, *required]))
    results = machine.probe_state.watchdog.probe_each(
        paths, lambda path: _stat_filesystem(machine, path)
    )
    # Read the mounts afterwards, because stat is what makes an automounter mount.
    mounts = _read_mounts(machine, paths)
    return {
        path: result if isinstance(result, Gap) else Filesystem(mounts[path], *result)
        for path, result in results.items()
    }


def _stat_filesystem(machine: Machine, path: str) -> tuple[Reading[Space], str | None]:
    """Return the space at a path, and the kernel's error if it refused to tell."""
    command = ["stat", "-f", "-c", "%S %b %a %c %d", path.rstrip("/") + "/."]
    output = machine.run(f"stat {path}", command, STAT_TIMEOUT_SECONDS)
    if isinstance(output, Gap):
        return output, None
    if output.hung:
        return Gap("hung", path, f"within {STAT_TIMEOUT_SECONDS} s"), None
    if output.code:
        error = output.complaint.rpartition(": ")[2]
        return Gap("unreadable", path, error), error
    return parsed(output.stdout, _parse_space, path), None


def _parse_space(numbers: str) -> Space:
    block_size, blocks, free_blocks, files, free_files = map(int, numbers.split())
    return Space(block_size * blocks, block_size * free_blocks, free_files if files else None)


def _read_mounts(machine: Machine, paths: Collection[str]) -> dict[str, Reading[Mount | None]]:
    def keep(table: str) -> str:
        """Keep only our paths. Others may be users' homes, and options may hold secrets."""
        if table.startswith(EXCERPT_HEADER):
            return table
        rows = [line.split() for line in table.strip().split("\n")]
        if any(len(row) != 6 for row in rows):
            raise ValueError(table)
        # The last mount on a path hides the others. An autofs entry is not yet a mount.
        mounted = {
            _unescape(mount_point): [kind, options.startswith("ro")]
            for _, mount_point, kind, options, _, _ in rows
            if kind != "autofs"
        }
        return EXCERPT_HEADER + json.dumps({path: mounted.get(path) for path in paths})

    def parse_mount(path: str, excerpt: str) -> Reading[Mount | None]:
        row = json.loads(excerpt.removeprefix(EXCERPT_HEADER)).get(path, NOT_IN_SNAPSHOT)
        return row if row is None or row is NOT_IN_SNAPSHOT else Mount(*row)

    table = machine.excerpt("/proc/mounts", keep)
    return {path: parsed(table, partial(parse_mount, path), "/proc/mounts") for path in paths}


def _unescape(field: str) -> str:
    """Decode the octal escapes in a path from /proc/mounts."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
