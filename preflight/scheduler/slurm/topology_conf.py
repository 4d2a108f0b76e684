"""Parses topology.conf and `scontrol show topology`, which have the same grammar."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.model.units import MIB, size
from preflight.scheduler.topology import Switch

MAX_BYTES = 4 * MIB
MAX_INCLUDES = 256

# The keys that may follow each first key. Level, BlockIndex and BlockSize are scontrol's.
_KEYS = {
    "switchname": {"nodes", "switches", "linkspeed", "level"},
    "blockname": {"nodes", "blockindex", "blocksize"},
    "blocksizes": set(),
    "aggregatedblock": {"nodes", "blockindex", "blocksize"},
}
_SETTING = re.compile(r'\s*([\w.]+)\s*=\s*(?:"([^"]*)"|(\S+))(?=\s|$)')
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.I)
_ESCAPE_OR_COMMENT = re.compile(r"\\(.)|#.*")


def read_text(path: Path) -> str:
    """Returns a file's text, unless it is too large."""
    from preflight.model.text import decode  # its library is large, and an agent never needs it

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PreflightError(f"{clip(str(path))}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise PreflightError(f"{clip(str(path))}: larger than the limit of {size(MAX_BYTES)}")
    return decode(data)


def read_conf(text: str, path: Path) -> Iterator[Switch]:
    """Yields the switches in a topology.conf and the files that it includes."""
    files, seen = [_lines(text, clip(str(path)))], {os.path.realpath(path)}
    while files:
        place, line = next(files[-1], ("", ""))
        if not line:
            files.pop()
        elif include := _INCLUDE.fullmatch(line):
            # As in Slurm, beside the first file, whichever file includes it.
            included = path.parent / include[1]
            files.append(_lines(_included_text(included, place, seen), clip(str(included))))
        elif switch := _switch(place, line):
            yield switch


def read_shown(text: str, command: str) -> Iterator[Switch]:
    """Yields the switches that `scontrol show topology` printed.

    Rings, toruses and remarks are passed over, and so are the keys of a later Slurm.
    """
    for place, line in _lines(text, command):
        is_ours = line.startswith(("SwitchName=", "BlockName="))
        if is_ours and (switch := _switch(place, line, is_strict=False)):
            yield switch


def _included_text(path: Path, place: str, seen: set[str]) -> str:
    if not os.path.isfile(path):
        raise PreflightError(f"{place}: there is no file {clip(str(path))} to include")
    if os.path.realpath(path) in seen:
        raise PreflightError(f"{place}: {clip(str(path))} is included twice; take one out")
    if len(seen) > MAX_INCLUDES:
        raise PreflightError(f"{place}: more than {MAX_INCLUDES} included files; join them")
    seen.add(os.path.realpath(path))
    return read_text(path)


def _lines(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Each line that says something, joined to its continuations, and where it starts."""
    parts: list[str] = []
    for number, written in enumerate([*text.splitlines(), ""], start=1):
        part = _ESCAPE_OR_COMMENT.sub(lambda each: each[0] if each[1] else "", written).rstrip()
        continues = (len(part) - len(part.rstrip("\\"))) % 2 == 1
        parts.append(part[:-1] if continues else part)
        if not continues:
            if line := re.sub(r"\\(.)", r"\1", "".join(parts)).strip():
                yield f"{source}: line {number - len(parts) + 1}", line
            parts = []


def _switch(place: str, line: str, is_strict: bool = True) -> Switch | None:
    settings, end = {}, 0
    while setting := _SETTING.match(line, end):
        settings[setting[1].lower()], end = setting[2] or setting[3] or "", setting.end()
    first = next(iter(settings), "")
    if first not in _KEYS:
        raise PreflightError(
            f"{place}: '{clip(line, 40)}' is not Slurm's topology; a line starts with "
            "SwitchName=, BlockName=, BlockSizes= or Include"
        )
    if is_strict and end < len(line):
        raise PreflightError(
            f"{place}: '{clip(line[end:], 40)}' is not Key=value; a list may hold no spaces"
        )
    if is_strict and (unknown := settings.keys() - _KEYS[first] - {first}):
        raise PreflightError(
            f"{place}: unknown key '{clip(min(unknown), 40)}'; a switch has Nodes= or Switches=, "
            "and a block has Nodes="
        )
    nodes, children = settings.get("nodes", ""), settings.get("switches", "")
    if nodes and children and "level" not in settings:  # scontrol adds all the nodes below
        raise PreflightError(f"{place}: a switch has both Nodes= and Switches=; keep one")
    if first in ("switchname", "blockname"):
        return Switch(place, settings[first], "" if children else nodes, children)
    return None
