"""What a pass read and where, so that it can be read again without the probes.

Seeing that a node's files are as they were takes a tenth of the time of probing and judging it.
"""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from preflight.machine.files import KERNEL_LOG, list_folder, read_file, read_to_end
from preflight.machine.pci_config_space import is_config_space
from preflight.machine.readings import Gap, Reading, is_absent

SPARE_BYTES = 32  # that a number may grow by

# Whether a file that held the first, and now holds the second, is as good as unchanged.
Leeway = Callable[[bytes, bytes], bool]


class Sight(NamedTuple):
    verb: Literal["read", "list", "link"]
    path: str  # as the node spells it
    location: str  # where it is on this machine
    seen: Reading[bytes | frozenset[str] | str | int]


class Trail:
    def __init__(self) -> None:
        self._sights: list[Sight] = []
        self._excerpts: dict[str, list[Callable[[str], str]]] = defaultdict(list)
        self._log: int | None = None

    def note_file(self, path: str, location: str, data: Reading[bytes]) -> None:
        is_followed = path == KERNEL_LOG and self._log is not None and isinstance(data, bytes)
        self._sights.append(Sight("read", path, location, b"" if is_followed else data))

    def note_folder(self, path: str, location: str, names: Reading[list[str]]) -> None:
        seen = names if isinstance(names, Gap) else frozenset(names)
        self._sights.append(Sight("list", path, location, seen))

    def note_link(self, path: str, location: str, target: str | None = None) -> None:
        """With no `target`, call it before the link is followed, or a change may fall between."""
        self._sights.append(Sight("link", path, location, target or _target_or_errno(location)))

    def note_excerpt(self, path: str, keep: Callable[[str], str]) -> None:
        self._excerpts[path].append(keep)

    def follow_log(self, location: str) -> None:
        """Call it before the live log is read. Reading that again would cost a call per record."""
        if self._log is None:
            try:
                descriptor = os.open(location, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, descriptor)
                os.lseek(descriptor, 0, os.SEEK_END)
            except OSError:
                return
            self._log = descriptor

    def tests(
        self, matters: Callable[[Sight], bool], leeway_of: Callable[[str], Leeway | None]
    ) -> Iterator[tuple[Sight, Callable[[], bool]]]:
        """For each sight that matters, a test of whether it still holds."""
        sights = self._sights.copy()
        reads = Counter(sight.path for sight in sights if sight.verb == "read")
        for sight in filter(matters, dict.fromkeys(sights)):
            leeway = leeway_of(sight.path) if sight.verb == "read" else None
            keeps = self._excerpts.get(sight.path, [])
            if not leeway and len(keeps) == reads[sight.path] > 0:  # nobody saw the rest of it
                leeway = partial(_has_same_excerpts, keeps)
            yield sight, self._test(sight, leeway)

    def _test(self, sight: Sight, leeway: Leeway | None) -> Callable[[], bool]:
        verb, path, location, seen = sight
        if verb == "link":
            return partial(_is_same_link, location, seen)
        if is_absent(seen):
            return partial(_is_still_absent, os.fsencode(location))
        if verb == "list":
            return partial(_is_same_folder, path, location, seen)
        if path == KERNEL_LOG and self._log is not None and leeway and seen == b"":
            return partial(self._has_only_harmless_news, self._log, leeway)
        is_attribute = path.startswith("/sys/") and not is_config_space(path)
        if is_attribute and isinstance(seen, bytes) and len(seen) <= 4096:
            return partial(_is_same_attribute, os.fsencode(location), seen, leeway)
        return partial(_is_same_file, path, location, seen, leeway)

    def _has_only_harmless_news(self, descriptor: int, leeway: Leeway) -> bool:
        """A method, since the descriptor is open only for as long as the trail is kept."""
        news = read_to_end(descriptor, KERNEL_LOG)
        return isinstance(news, bytes) and leeway(b"", news)


def _is_same_attribute(location: bytes, seen: bytes, leeway: Leeway | None) -> bool:
    """Nearly every step is this one. sysfs gives all that a file holds in one read."""
    try:
        descriptor = os.open(location, os.O_RDONLY)
        try:
            now = os.read(descriptor, len(seen) + SPARE_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return False
    return now == seen or (len(now) < len(seen) + SPARE_BYTES and _allows(leeway, seen, now))


def _is_still_absent(location: bytes) -> bool:
    return not os.access(location, os.F_OK)


def _is_same_file(path: str, location: str, seen: object, leeway: Leeway | None) -> bool:
    now = read_file(location, path, os.O_NONBLOCK if path == KERNEL_LOG else 0)
    return now == seen or _allows(leeway, seen, now)


def _allows(leeway: Leeway | None, seen: object, now: object) -> bool:
    if not (leeway and isinstance(seen, bytes) and isinstance(now, bytes)):
        return False
    try:
        return leeway(seen, now)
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
