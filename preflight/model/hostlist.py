"""Slurm host lists, such as `n[001-064],gpu7`.

ClusterShell reads a wider grammar, and takes longer over 1,000 names than a whole admission may.
The tests hold this module against it.
"""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from preflight.model.errors import PreflightError
from preflight.model.report import clip

MAX_HOSTS = 100_000
MAX_NAME = 253
MAX_DIGITS = 18
MAX_CHARACTERS = 1 << 20

# Slurm has no groups, wildcards, steps or set operators.
_SPAN = rf"\d{{1,{MAX_DIGITS}}}(?:-\d{{1,{MAX_DIGITS}}})?"
_PATTERN = re.compile(rf"(?![.-])(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+", re.A)
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")
_BRACKET = re.compile(r"\[(.*?)\]")
_TYPED_RANGE = re.compile(
    r"(?P<stem>.*\D)(?P<first>\d+)(?:-|\.\.)(?P<again>(?P=stem))?(?P<last>\d+)(?P<domain>\.[a-z].*)?",
    re.I,
)
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")

Span = tuple[range, int]  # numbers, and the width that they are padded to


def expand(hostlist: str) -> list[str]:
    """Each name once, in the order written."""
    if len(hostlist) > MAX_CHARACTERS:
        raise PreflightError(f"the host list is longer than {MAX_CHARACTERS:,} characters")
    names = list[str]()
    for item in _ITEM.finditer(hostlist):
        texts, brackets = _parse(item[0])
        count = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets)
        if len(names) + count > MAX_HOSTS:
            raise PreflightError(f"the host list names more than {MAX_HOSTS:,} nodes")
        stems = [texts[0]]
        for spans, text in zip(brackets, texts[1:], strict=True):
            ends = [
                str(number).zfill(width) + text for numbers, width in spans for number in numbers
            ]
            stems = [stem + end for stem in stems for end in ends]
        names += stems
    if not names:
        raise PreflightError("the host list is empty; write it like n[001-064],gpu7")
    return list(dict.fromkeys(names))


def fold(names: Iterable[str]) -> str:
    """The inverse of `expand`.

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
    for prefix, each in numbers.items():
        folded.append(f"{prefix}[{','.join(_runs(each))}]" if each[1:] else prefix + each[0])
    return ",".join(sorted(folded))


class Matched(NamedTuple):
    nodes: list[str]
    unknown: dict[str, str | None]  # each with the node that differs only in its zeros, if one does


def match(names: Iterable[str], known: Collection[str]) -> Matched:
    """Find the known nodes that names mean, as people type them.

    A name may differ in case, have a domain or lack one, or be a range such as `n001-n003`.
    """
    by_short = dict[str, list[str]]()
    for node in known:
        by_short.setdefault(_short(node), []).append(node)

    def find(name: str) -> str | None:
        alike = by_short.get(_short(name), [])
        if "." in name:  # another domain is another machine
            alike = [n for n in alike if "." not in n or n.lower() == name.lower().rstrip(".")]
        return name if name in known else alike[0] if len(alike) == 1 else None

    def spelt_out(name: str) -> str:
        span = _TYPED_RANGE.fullmatch(name)
        # `n1-3` may be one new node's name, unless `n1` is a node.
        if not span or find(name) or not (span["again"] or find(span["stem"] + span["first"])):
            return name
        return f"{span['stem']}[{span['first']}-{span['last']}]{span['domain'] or ''}"

    unpadded = {_LEADING_ZEROS.sub("", short): nodes[0] for short, nodes in by_short.items()}
    matched = Matched([], {})
    for name in expand(",".join(map(spelt_out, names))):
        if found := find(name):
            matched.nodes.append(found)
        else:
            matched.unknown[name] = unpadded.get(_LEADING_ZEROS.sub("", _short(name)))
    return matched._replace(nodes=list(dict.fromkeys(matched.nodes)))


def _short(name: str) -> str:
    """Return a name without its domain, in lower case. An address has no domain."""
    short, _, domain = name.lower().partition(".")
    return short if re.match("[a-z]", domain or "a") else name.lower()


def _parse(pattern: str) -> tuple[list[str], list[list[Span]]]:
    """What lies around the brackets, and what lies in them."""
    if not _PATTERN.fullmatch(pattern):
        raise _malformed(pattern)
    parts = _BRACKET.split(pattern, maxsplit=MAX_NAME)
    texts, brackets = parts[::2], [part.split(",") for part in parts[1::2]]
    widest = (max(len(end) for span in spans for end in span.split("-")) for spans in brackets)
    if sum(map(len, texts)) + sum(widest) > MAX_NAME:
        raise PreflightError(f"the host list has a name of more than {MAX_NAME} characters")
    return texts, [[_span(span, pattern) for span in spans] for spans in brackets]


def _span(text: str, pattern: str) -> Span:
    """Slurm pads to the width of the first number: `08-100` has 08, 99 and 100."""
    first, _, last = text.partition("-")
    numbers, is_padded = range(int(first), int(last or first) + 1), last[:-1].startswith("0")
    if not numbers or (is_padded and len(last) != len(first)):
        raise _malformed(pattern)
    return numbers, len(first)


def _runs(numbers: list[str]) -> Iterator[str]:
    numbers = sorted(numbers, key=lambda number: (len(number), number))
    first = numbers[0]
    for last, following in itertools.pairwise([*numbers, ""]):
        # Other tools do not read a range that outgrows its padding.
        keeps_padding = len(following) == len(first) or first == str(int(first))
        if not (keeps_padding and following == str(int(last) + 1).zfill(len(first))):
            yield first if first == last else f"{first}-{last}"
            first = following


def _malformed(pattern: str) -> PreflightError:
    return PreflightError(f"'{clip(pattern, 60)}' is not a host list; write it like n[001-064]")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts mlx5_2 before mlx5_10, and leaves PCI addresses in bus order."""
    if ":" in name and "." in name:
        return [(0, name)]
    return [(int(digits or 0), rest) for digits, rest in re.findall(r"([0-9]{0,18})(\D*)", name)]
