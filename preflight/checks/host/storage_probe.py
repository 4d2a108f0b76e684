"""File systems. Each is asked in a child process, since a dead network mount never answers."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.machine.readings import Gap, Reading, parsed

LOCAL_PATHS = ("/", "/tmp", "/dev/shm")
ANSWER_SECONDS = 10
EXCERPT_MARK = "# type and read-only flag of the mounts that were asked about\n"
NOT_ASKED = Gap("absent", "this mount", "is not in the snapshot", "Take one with this profile.")


@dataclass(frozen=True)
class Space:
    total_bytes: int
    free_bytes: int
    free_files: int | None  # None where the file system has no fixed number


@dataclass(frozen=True)
class Mount:
    kind: str
    read_only: bool


@dataclass(frozen=True)
class Filesystem:
    mount: Reading[Mount | None]  # None if the path is not itself a mount point
    space: Reading[Space]
    refusal: str | None = None  # the kernel's error, such as "Stale file handle"


def probe_filesystems(
    machine: Machine, required: Collection[str]
) -> dict[str, Reading[Filesystem]]:
    paths = list(dict.fromkeys([*LOCAL_PATHS, *required]))
    answers = machine.memory.watch.each(paths, lambda path: _ask(machine, path))
    # Afterwards, since asking is what makes an automounter mount.
    mounts = _mounts(machine, paths)
    return {
        path: answer if isinstance(answer, Gap) else Filesystem(mounts[path], *answer)
        for path, answer in answers.items()
    }


def _ask(machine: Machine, path: str) -> tuple[Reading[Space], str | None]:
    command = ["stat", "-f", "-c", "%S %b %a %c %d", path.rstrip("/") + "/."]
    output = machine.run(f"stat {path}", command, ANSWER_SECONDS)
    if isinstance(output, Gap):
        return output, None
    if output.hung:
        return Gap("hung", path, f"within {ANSWER_SECONDS} s"), None
    if output.code:
        error = output.complaint.rpartition(": ")[2]
        return Gap("unreadable", path, error), error
    return parsed(output.stdout, _space, path), None


def _space(numbers: str) -> Space:
    block, blocks, free_blocks, files, free_files = map(int, numbers.split())
    return Space(block * blocks, block * free_blocks, free_files if files else None)


def _mounts(machine: Machine, paths: Collection[str]) -> dict[str, Reading[Mount | None]]:
    def keep(table: str) -> str:
        """One row for each of our paths. Others may be users' homes; options may be secret."""
        if table.startswith(EXCERPT_MARK):
            return table
        rows = [line.split() for line in table.strip().split("\n")]
        if any(len(row) != 6 for row in rows):
            raise ValueError(table)
        # The last mount on a path hides the others. An autofs entry is only a promise of one.
        mounted = {_unescape(r[1]): [r[2], r[3][:2] == "ro"] for r in rows if r[2] != "autofs"}
        return EXCERPT_MARK + json.dumps({path: mounted.get(path) for path in paths})

    def mount_at(path: str, excerpt: str) -> Reading[Mount | None]:
        row = json.loads(excerpt.removeprefix(EXCERPT_MARK)).get(path, NOT_ASKED)
        return row if row is None or row is NOT_ASKED else Mount(*row)

    table = machine.excerpt("/proc/mounts", keep)
    return {path: parsed(table, partial(mount_at, path), "/proc/mounts") for path in paths}


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
