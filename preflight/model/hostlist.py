"""Expands, folds and matches Slurm host lists, such as `n[001-064],gpu7`.

ClusterShell reads a wider grammar, and takes longer over 1,000 names than a whole admission may.
The tests compare this module with it.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from preflight.model.base_record import clip
from preflight.model.errors import PreflightError

MAX_HOSTS = 100_000
MAX_NAME = 253
MAX_DIGITS = 18
MAX_CHARACTERS = 1 << 20

# Slurm has no groups, wildcards, steps or set operators.
_RANGE = rf"\d{{1,{MAX_DIGITS}}}(?:-\d{{1,{MAX_DIGITS}}})?"
_PATTERN = re.compile(rf"(?![.-])(?:[\w.-]|\[{_RANGE}(?:,{_RANGE})*\])+", re.A)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKET = re.compile(r"\[(.*?)\]")
_TYPED_RANGE = re.compile(
    r"(?P<stem>.*\D)(?P<first>\d+)(?:-|\.\.)(?P<again>(?P=stem))?(?P<last>\d+)(?P<domain>\.[a-z].*)?",
    re.I,
)
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")

_NumberRange = tuple[range, int]  # numbers, and the width that they are padded to


def expand(hostlist: str) -> list[str]:
    """Return the names in a host list, each once, in the order written."""
    if len(hostlist) > MAX_CHARACTERS:
        raise PreflightError(f"the host list is longer than {MAX_CHARACTERS:,} characters")
    names = list[str]()
    for item in _ITEM.finditer(hostlist):
        texts, brackets = _split_brackets(item[0])
        count = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets)
        if len(names) + count > MAX_HOSTS:
            raise PreflightError(f"the host list names more than {MAX_HOSTS:,} nodes")
        stems = [texts[0]]
        for spans, text in zip(brackets, texts[1:], strict=True):
            ends = [str(n).zfill(width) + text for numbers, width in spans for n in numbers]
            stems = [stem + end for stem in stems for end in ends]
        names += stems
    if not names:
        raise PreflightError("the host list is empty; write it like n[001-064],gpu7")
    return list(dict.fromkeys(names))


def fold(names: Iterable[str]) -> str:
    """Return the host list for some names. It is the inverse of `expand`.

    Only a name's last number is folded, since Slurm before 23.11 refuses text after a bracket.
    """
    numbers: dict[str, list[str]] = {}
    folded = []
    for name in set(names):
        prefix = name.rstrip("0123456789")
        if prefix and 0 < len(name) - len(prefix) <= MAX_DIGITS:
            numbers.setdefault(prefix, []).append(name[len(prefix) :])
        else:
            folded.append(name)
    for prefix, suffixes in numbers.items():
        if len(suffixes) == 1:
            folded.append(prefix + suffixes[0])
        else:
            folded.append(f"{prefix}[{','.join(_fold_numbers(suffixes))}]")
    return ",".join(sorted(folded))


class NameMatches(NamedTuple):
    """The known nodes that typed names refer to, and the names that refer to none."""

    nodes: list[str]
    unknown: dict[str, str | None]  # each with any node that differs only in leading zeros


def match(names: Iterable[str], known: Collection[str]) -> NameMatches:
    """Find the known nodes that typed names refer to.

    A name may differ in case, have a domain or lack one, or be a range such as `n001-n003`.
    """
    by_short = dict[str, list[str]]()
    for node in known:
        by_short.setdefault(_short_name(node), []).append(node)

    def find(name: str) -> str | None:
        if name in known:
            return name
        candidates = by_short.get(_short_name(name), [])
        if "." in name:  # another domain is another machine
            candidates = [
                n for n in candidates if "." not in n or n.lower() == name.lower().rstrip(".")
            ]
        return candidates[0] if len(candidates) == 1 else None

    def with_brackets(name: str) -> str:
        span = _TYPED_RANGE.fullmatch(name)
        # `n1-3` may be one new node's name, unless `n1` is a node.
        if not span or find(name) or not (span["again"] or find(span["stem"] + span["first"])):
            return name
        return f"{span['stem']}[{span['first']}-{span['last']}]{span['domain'] or ''}"

    unpadded = {_LEADING_ZEROS.sub("", short): nodes[0] for short, nodes in by_short.items()}
    matched = NameMatches([], {})
    for name in expand(",".join(map(with_brackets, names))):
        if found := find(name):
            matched.nodes.append(found)
        else:
            matched.unknown[name] = unpadded.get(_LEADING_ZEROS.sub("", _short_name(name)))
    return matched._replace(nodes=list(dict.fromkeys(matched.nodes)))


def natural_sort_key(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts mlx5_2 before mlx5_10, and leaves PCI addresses in bus order."""
    if ":" in name and "." in name:
        return [(0, name)]
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"([0-9]{0,18})(\D*)", name)]


def short_names(names: Collection[str], fits: int = 12) -> dict[str, str]:
    """Return a label for each name. If any is long, the words that all of them share become `…`."""
    if len(names) < 2 or max(map(len, names)) <= fits:
        return {name: name for name in names}
    start = _shared_words(names)
    end = _shared_words([name[start:][::-1] for name in names])
    return {n: "…" * bool(start) + n[start : len(n) - end] + "…" * bool(end) for n in names}


def _shared_words(names: Collection[str]) -> int:
    """Return how many characters all names start with, up to and including a separator."""
    pairs = zip(min(names), max(names), strict=False)
    shared = "".join(first for first, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
    return max(map(shared.rfind, "-._")) + 1


def _short_name(name: str) -> str:
    """Return a name without its domain, in lower case. An IP address is kept whole."""
    short, _, domain = name.lower().partition(".")
    return short if re.match("[a-z]", domain or "a") else name.lower()


def _split_brackets(pattern: str) -> tuple[list[str], list[list[_NumberRange]]]:
    """Split one item of a host list into the texts around its brackets, and the ranges in them."""
    if not _PATTERN.fullmatch(pattern):
        raise _syntax_error(pattern)
    parts = _BRACKET.split(pattern, maxsplit=MAX_NAME)
    texts, brackets = parts[::2], [part.split(",") for part in parts[1::2]]
    widest = (max(len(end) for span in spans for end in span.split("-")) for spans in brackets)
    if sum(map(len, texts)) + sum(widest) > MAX_NAME:
        raise PreflightError(f"the host list has a name of more than {MAX_NAME} characters")
    return texts, [[_parse_range(span, pattern) for span in spans] for spans in brackets]


def _parse_range(text: str, pattern: str) -> _NumberRange:
    """Parse a range. Slurm pads to the width of the first number: `08-100` has 08, 99 and 100."""
    first, _, last = text.partition("-")
    numbers = range(int(first), int(last or first) + 1)
    is_padded = last[:-1].startswith("0")
    if not numbers or (is_padded and len(last) != len(first)):
        raise _syntax_error(pattern)
    return numbers, len(first)


def _fold_numbers(numbers: list[str]) -> Iterator[str]:
    """Yield the numbers in order, with consecutive ones joined into ranges."""
    numbers = sorted(numbers, key=lambda number: (len(number), number))
    first = numbers[0]
    for last, following in itertools.pairwise([*numbers, ""]):
        # Other tools do not read a range that outgrows its padding.
        keeps_padding = len(following) == len(first) or first == str(int(first))
        if not (keeps_padding and following == str(int(last) + 1).zfill(len(first))):
            yield first if first == last else f"{first}-{last}"
            first = following


def _syntax_error(pattern: str) -> PreflightError:
    return PreflightError(f"'{clip(pattern, 60)}' is not a host list; write it like n[001-064]")
