"""Finds the runs that were between two nodes, and which two.

Where a log does not name its hosts, they are taken from the name of its file or folder.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from preflight.importers.log_results import TEST_WORDS
from preflight.importers.result import Result

Pair = tuple[str, str]

MAX_WORDS = 12  # in one host's name

_WORD = re.compile(r"[^\W_]+")
_PART_OF_A_NODE = re.compile(r"(?:gpu|nic|hca|ib|eth|port|numa|qps?)\d", re.I)
_SEPARATOR = re.compile(r"[\W_]+(?:(?:to|vs|and|from|with)[\W_]+)?", re.I)
_A_TO_B = re.compile(
    r"[\W_]*([A-Za-z][A-Za-z0-9-]*)[_. ]+(?:to|vs)[_. ]+([A-Za-z][A-Za-z0-9-]*)[\W_]*"
)


class KnownHosts:
    """The hosts that the logs name. A host's short and full names count as one."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name: name for name in names}
        full_names = defaultdict(list)
        for name in self._names:
            short = name.partition(".")[0]
            if short != name and not short.isdecimal():
                full_names[short].append(name)
        for short, (name, *duplicates) in full_names.items():
            if not duplicates:  # in two domains, they are two hosts
                self._names[name] = self._names.setdefault(short, name)
        self._patterns = {_name_pattern(name) for name in self._names if not name.isdecimal()}

    def pair(self, names: Iterable[str]) -> Pair | None:
        """Return the hosts with these names in order, or None unless there are exactly two."""
        hosts = sorted({self._names.get(name, name) for name in names})
        return (hosts[0], hosts[1]) if len(hosts) == 2 else None

    def pair_in_path(self, path: Path) -> Pair | None:
        """Return the two hosts in the name of a file, or of the file and its folder.

        A dead node is in no log, so a name that differs from a known one only in its numbers also
        counts.
        """
        names = path.name, path.absolute().parent.name
        for is_host in (self._names.__contains__, self._matches_pattern):
            in_file, in_folder = (list(_hosts_in(name, is_host)) for name in names)
            if pair := self.pair(in_file) or self.pair(in_file + in_folder):
                return pair
        return None

    def path_pattern(self, path: Path) -> str:
        """Return the end of a path, with `*` in place of hosts, job numbers and times."""
        text = "/".join(path.absolute().parts[-3:])
        for host in sorted(_hosts_in(text, self._matches_pattern), key=len, reverse=True):
            text = text.replace(host, "*")
        return re.sub(r"\d{4,}", "*", text)

    def _matches_pattern(self, name: str) -> bool:
        return name in self._names or _name_pattern(name) in self._patterns


def guess_hosts_from_path(path: Path) -> tuple[str, ...]:
    """Return two hosts that a path clearly names, as in `n1_n2` or `castor_to_pollux`, or none."""
    for name in (path.name, path.absolute().parent.name):
        text = TEST_WORDS.sub("_", name)
        candidates = list(_adjacent_similar_names(text))
        longest = max((len(first) for first, _ in candidates), default=0)
        if len(best := [pair for pair in candidates if len(pair[0]) == longest]) == 1:
            return best[0]
        if match := _A_TO_B.fullmatch(text):
            return match.groups()
    return ()


class PairRun(NamedTuple):
    """A run between two known hosts."""

    pair: Pair
    result: Result
    file_pattern: str  # the same for the files that one script wrote
    position: int  # among its file's runs


def split_off_pairs(results: Sequence[Result]) -> tuple[list[PairRun], list[Result]]:
    """Split the results into runs between two known hosts, and all others."""
    by_file: dict[Path, list[Result]] = defaultdict(list)
    for result in results:
        by_file[result.file].append(result)
    hosts = KnownHosts(_all_hosts(results))
    pairs, others = [], []
    for file, runs in by_file.items():
        if not any(len(run.hosts) == 2 or _may_be_unnamed_pair(run) for run in runs):
            others += runs
            continue
        file_pattern, in_name = hosts.path_pattern(file), hosts.pair_in_path(file)
        # Hosts that the runs print are more reliable than the file's name.
        printed = {host for run in runs if not _may_be_unnamed_pair(run) for host in run.hosts}
        file_pair = hosts.pair(printed) if printed else in_name
        for position, run in enumerate(runs):
            if _may_be_unnamed_pair(run):
                pair = file_pair and hosts.pair([*file_pair, *run.hosts])
            else:
                pair = hosts.pair(run.hosts)
            if pair:
                pairs.append(PairRun(pair, run, file_pattern, position))
            else:
                others.append(run)
    return pairs, others


def _adjacent_similar_names(text: str) -> Iterator[Pair]:
    """Yield each two names that stand side by side and differ only in their numbers."""
    for first in _WORD.finditer(text):
        for end in _word_ends(text, first.start()):
            name, separator = text[first.start() : end], _SEPARATOR.match(text, end)
            if separator and _may_be_host(name):
                start = separator.end()
                others = (text[start:last] for last in _word_ends(text, start))
                similar = (other for other in others if _name_pattern(other) == _name_pattern(name))
                yield from ((name, other) for other in similar if other != name)


def _may_be_host(name: str) -> bool:
    is_name = re.fullmatch(r"[A-Za-z][^\s_]*|\d+(?:\.\d+){3}", name)
    return bool(is_name) and _name_pattern(name) != name and not _PART_OF_A_NODE.fullmatch(name)


def _hosts_in(text: str, is_host: Callable[[str], bool]) -> Iterator[str]:
    """Yield the hosts in a text. The longest match wins, so gpu-1 is not found in gpu-1-2."""
    consumed = 0
    for word in _WORD.finditer(text):
        if word.start() >= consumed:
            names = [text[word.start() : end] for end in _word_ends(text, word.start())]
            if name := next(filter(is_host, reversed(names)), None):
                consumed = word.start() + len(name)
                yield name


def _word_ends(text: str, start: int) -> list[int]:
    return [word.end() for word in _WORD.finditer(text, start)][:MAX_WORDS]


def _name_pattern(name: str) -> str:
    return re.sub(r"\d+", "#", name)


def _all_hosts(results: Sequence[Result]) -> Iterator[str]:
    printed = {host for result in results for host in result.hosts}
    yield from printed
    known = KnownHosts(printed)
    for file in {result.file for result in results if _may_be_unnamed_pair(result)}:
        if not known.pair_in_path(file):
            yield from guess_hosts_from_path(file)


def _may_be_unnamed_pair(result: Result) -> bool:
    """Return whether the run may have been on two hosts that its log does not both name."""
    if (log := result.log) is None or len(log.hosts) > 1:
        return False
    if log.tool == "perftest":
        return log.spans_nodes or not log.connection
    is_cut_off_in_rank_list = log.status == "incomplete" and not log.rows
    return "nodes" not in log.params or is_cut_off_in_rank_list
