"""Tracks the files that a check run read, so that a recheck can tell whether any has changed.

Comparing the files takes a tenth of the time of running the probes and checks again.
"""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from preflight.machine.files import KERNEL_LOG, is_config_space, list_folder, read_file, read_to_end
from preflight.machine.missing_readings import Gap, Reading, is_absent

SPARE_BYTES = 32  # room for a number to grow

# Given a file's old and new content, returns whether the difference can be ignored.
Tolerance = Callable[[bytes, bytes], bool]


class TrackedRead(NamedTuple):
    """One read of a file, folder or link, and what it returned."""

    verb: Literal["read", "list", "link"]
    path: str  # as seen on the node
    location: str  # where it is on this machine
    seen: Reading[bytes | frozenset[str] | str | int]


class ReadTracker:
    """The reads that one check run made."""

    def __init__(self) -> None:
        self._reads: list[TrackedRead] = []
        self._excerpts: dict[str, list[Callable[[str], str]]] = defaultdict(list)
        self._log: int | None = None

    def note_file(self, path: str, location: str, data: Reading[bytes]) -> None:
        """Record a file's content."""
        is_followed = path == KERNEL_LOG and self._log is not None and isinstance(data, bytes)
        self._reads.append(TrackedRead("read", path, location, b"" if is_followed else data))

    def note_folder(self, path: str, location: str, names: Reading[list[str]]) -> None:
        """Record a folder's names."""
        seen = names if isinstance(names, Gap) else frozenset(names)
        self._reads.append(TrackedRead("list", path, location, seen))

    def note_link(self, path: str, location: str, target: str | None = None) -> None:
        """Record a link's target. Without `target`, call this before following the link."""
        self._reads.append(
            TrackedRead("link", path, location, target or _target_or_errno(location))
        )

    def note_excerpt(self, path: str, keep: Callable[[str], str]) -> None:
        """Record that only the part of a file that `keep` selects was used."""
        self._excerpts[path].append(keep)

    def follow_log(self, location: str) -> None:
        """Open the live kernel log at its end. Call this before the log is read.

        A recheck then reads only the new records, since each record costs a system call.
        """
        if self._log is None:
            try:
                descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, descriptor)
                os.lseek(descriptor, 0, os.SEEK_END)
            except OSError:
                return
            self._log = descriptor

    def tests(
        self,
        matters: Callable[[TrackedRead], bool],
        tolerance_for: Callable[[str], Tolerance | None],
    ) -> Iterator[tuple[TrackedRead, Callable[[], bool]]]:
        """Yield each read that matters, with a test of whether its result is unchanged."""
        tracked = self._reads.copy()
        reads = Counter(read.path for read in tracked if read.verb == "read")
        for read in filter(matters, dict.fromkeys(tracked)):
            tolerance = tolerance_for(read.path) if read.verb == "read" else None
            keeps = self._excerpts.get(read.path, [])
            if not tolerance and len(keeps) == reads[read.path] > 0:  # only excerpts were used
                tolerance = partial(_has_same_excerpts, keeps)
            yield read, self._test(read, tolerance)

    def _test(self, read: TrackedRead, tolerance: Tolerance | None) -> Callable[[], bool]:
        verb, path, location, seen = read
        if verb == "link":
            return partial(_is_same_link, location, seen)
        if is_absent(seen):
            return partial(_is_still_absent, os.fsencode(location))
        if verb == "list":
            return partial(_is_same_folder, path, location, seen)
        if path == KERNEL_LOG and self._log is not None and tolerance and seen == b"":
            return partial(self._new_records_are_harmless, self._log, tolerance)
        is_attribute = path.startswith("/sys/") and not is_config_space(path)
        if is_attribute and isinstance(seen, bytes) and len(seen) <= 4096:
            return partial(_is_same_attribute, os.fsencode(location), seen, tolerance)
        return partial(_is_same_file, path, location, seen, tolerance)

    def _new_records_are_harmless(self, descriptor: int, tolerance: Tolerance) -> bool:
        """Test the new log records. As a method, it keeps the descriptor's owner alive."""
        new_records = read_to_end(descriptor, KERNEL_LOG)
        return isinstance(new_records, bytes) and tolerance(b"", new_records)


def _is_same_attribute(location: bytes, seen: bytes, tolerance: Tolerance | None) -> bool:
    """Compare a sysfs attribute, the commonest case. sysfs returns it all in one read."""
    try:
        descriptor = os.open(location, os.O_RDONLY)
        try:
            now = os.read(descriptor, len(seen) + SPARE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return now == seen or (len(now) < len(seen) + SPARE_BYTES and _allows(tolerance, seen, now))


def _is_still_absent(location: bytes) -> bool:
    return not os.access(location, os.F_OK)


def _is_same_file(path: str, location: str, seen: object, tolerance: Tolerance | None) -> bool:
    now = read_file(location, path, os.O_NONBLOCK if path == KERNEL_LOG else 0)
    return now == seen or _allows(tolerance, seen, now)


def _allows(tolerance: Tolerance | None, seen: object, now: object) -> bool:
    if not (tolerance and isinstance(seen, bytes) and isinstance(now, bytes)):
        return False
    try:
        return tolerance(seen, now)
    except (ValueError, LookupError):
        return False


def _has_same_excerpts(keeps: list[Callable[[str], str]], before: bytes, now: bytes) -> bool:
    old, new = before.decode(errors="replace"), now.decode(errors="replace")
    return all(keep(old) == keep(new) for keep in keeps)


def _is_same_folder(path: str, location: str, seen: object) -> bool:
    try:
        return seen == frozenset(os.listdir(location))
    except OSError:
        return isinstance(seen, Gap) and seen == list_folder(location, path)


def _is_same_link(location: str, seen: object) -> bool:
    return _target_or_errno(location) == seen


def _target_or_errno(location: str) -> str | int:
    try:
        return os.readlink(location)
    except OSError as error:
        return error.errno or 0
