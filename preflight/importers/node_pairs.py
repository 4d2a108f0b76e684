"""The two hosts in a file's or folder's name, for logs that do not name them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from preflight.importers.log_results import NOT_THE_NODE
from preflight.importers.result import Result

Pair = tuple[str, str]

MOST_WORDS = 12  # in one host's name

_WORD = re.compile(r"[^\W_]+")
_PART_OF_A_NODE = re.compile(r"(?:gpu|nic|hca|ib|eth|port|numa|qps?)\d", re.I)
_LINK = re.compile(r"[\W_]+(?:(?:to|vs|and|from|with)[\W_]+)?", re.I)
_SAID = re.compile(
    r"[\W_]*([A-Za-z][A-Za-z0-9-]*)[_. ]+(?:to|vs)[_. ]+([A-Za-z][A-Za-z0-9-]*)[\W_]*"
)


class Hosts:
    """The hosts that are known so far, by any of their spellings."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name: name for name in names}
        in_full = defaultdict(list)
        for name in self._names:
            short = name.partition(".")[0]
            if short != name and not short.isdecimal():
                in_full[short].append(name)
        for short, (name, *namesakes) in in_full.items():
            if not namesakes:  # in two domains, they are two hosts
                self._names[name] = self._names.setdefault(short, name)
        self._shapes = {_shape(name) for name in self._names if not name.isdecimal()}

    def pair(self, names: Iterable[str]) -> Pair | None:
        """None unless they are two different hosts."""
        hosts = sorted({self._names.get(name, name) for name in names})
        return (hosts[0], hosts[1]) if len(hosts) == 2 else None

    def pair_in(self, path: Path) -> Pair | None:
        """A dead node is in no log, so a name that differs only in its numbers will also do."""
        names = path.name, path.absolute().parent.name
        for is_host in (self._names.__contains__, self._is_alike):
            in_file, in_folder = (list(_hosts_in(name, is_host)) for name in names)
            if pair := self.pair(in_file) or self.pair(in_file + in_folder):
                return pair
        return None

    def without_hosts(self, path: Path) -> str:
        """The same for the logs that one script wrote for different pairs."""
        text = "/".join(path.absolute().parts[-3:])
        for host in sorted(_hosts_in(text, self._is_alike), key=len, reverse=True):
            text = text.replace(host, "*")
        return re.sub(r"\d{4,}", "*", text)  # job numbers and times

    def _is_alike(self, name: str) -> bool:
        return name in self._names or _shape(name) in self._shapes


def evident_hosts(path: Path) -> tuple[str, ...]:
    """Two that need no other log: like names side by side, or `castor_to_pollux`."""
    for name in (path.name, path.absolute().parent.name):
        text = NOT_THE_NODE.sub("_", name)
        twins = list(_twins(text))
        widest = max((len(first) for first, _ in twins), default=0)
        if len(found := [pair for pair in twins if len(pair[0]) == widest]) == 1:
            return found[0]
        if said := _SAID.fullmatch(text):
            return said.groups()
    return ()


def _twins(text: str) -> Iterator[Pair]:
    for first in _WORD.finditer(text):
        for end in _ends(text, first.start()):
            name, link = text[first.start() : end], _LINK.match(text, end)
            if link and _may_be_host(name):
                others = (text[link.end() : last] for last in _ends(text, link.end()))
                alike = (other for other in others if _shape(other) == _shape(name))
                yield from ((name, other) for other in alike if other != name)


def _may_be_host(name: str) -> bool:
    is_numbered = re.fullmatch(r"[A-Za-z][^\s_]*|\d+(?:\.\d+){3}", name) and _shape(name) != name
    return bool(is_numbered) and not _PART_OF_A_NODE.fullmatch(name)


def _hosts_in(text: str, is_host: Callable[[str], bool]) -> Iterator[str]:
    """Of names that start at one place, the longest, so that gpu-1 is not found in gpu-1-2."""
    taken = 0
    for word in _WORD.finditer(text):
        if word.start() >= taken:
            names = [text[word.start() : end] for end in _ends(text, word.start())]
            if name := next(filter(is_host, reversed(names)), None):
                taken = word.start() + len(name)
                yield name


def _ends(text: str, start: int) -> list[int]:
    return [word.end() for word in _WORD.finditer(text, start)][:MOST_WORDS]


def _shape(name: str) -> str:
    return re.sub(r"\d+", "#", name)


# MERGED: Tells the runs between two nodes from all others, and says which two.


class PairRun(NamedTuple):
    pair: Pair
    result: Result
    series: str  # the same for files that are named alike
    place: int  # among its file's runs


def split_off_pairs(results: Sequence[Result]) -> tuple[list[PairRun], list[Result]]:
    by_file: dict[Path, list[Result]] = defaultdict(list)
    for result in results:
        by_file[result.file].append(result)
    hosts = Hosts(_all_hosts(results))
    pairs, others = [], []
    for file, runs in by_file.items():
        if not any(len(run.hosts) == 2 or _may_hide_a_pair(run) for run in runs):
            others += runs
            continue
        series, in_name = hosts.without_hosts(file), hosts.pair_in(file)
        # Where the file's runs name their hosts, they know better than its name.
        printed = {host for run in runs if not _may_hide_a_pair(run) for host in run.hosts}
        of_file = hosts.pair(printed) if printed else in_name
        for place, run in enumerate(runs):
            if _may_hide_a_pair(run):
                pair = of_file and hosts.pair([*of_file, *run.hosts])
            else:
                pair = hosts.pair(run.hosts)
            if pair:
                pairs.append(PairRun(pair, run, series, place))
            else:
                others.append(run)
    return pairs, others


def _all_hosts(results: Sequence[Result]) -> Iterator[str]:
    printed = {host for result in results for host in result.hosts}
    yield from printed
    known = Hosts(printed)
    for file in {result.file for result in results if _may_hide_a_pair(result)}:
        if not known.pair_in(file):
            yield from evident_hosts(file)


def _may_hide_a_pair(result: Result) -> bool:
    """Whether its log leaves open which hosts it ran on."""
    if (log := result.log) is None or len(log.hosts) > 1:
        return False
    if log.tool == "perftest":
        return log.spans_nodes or not log.connection
    is_cut_among_its_ranks = log.status == "incomplete" and not log.rows
    return "nodes" not in log.params or is_cut_among_its_ranks
