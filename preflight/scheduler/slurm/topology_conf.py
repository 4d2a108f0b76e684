"""Parses topology.conf and `scontrol show topology`, which have the same grammar."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.model.errors import PreflightError
from preflight.model.record import clip
from preflight.model.units import MIB, format_size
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
    """Return a file's text, unless it is too large."""
    from preflight.model.decoding import decode  # its library is large, and an agent never needs it

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PreflightError(f"{clip(str(path))}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise PreflightError(
            f"{clip(str(path))}: larger than the limit of {format_size(MAX_BYTES)}"
        )
    return decode(data)


def parse_conf(text: str, path: Path) -> Iterator[Switch]:
    """Yield the switches in a topology.conf and the files that it includes."""
    files, seen = [_logical_lines(text, clip(str(path)))], {os.path.realpath(path)}
    while files:
        location, line = next(files[-1], ("", ""))
        if not line:
            files.pop()
        elif include := _INCLUDE.fullmatch(line):
            # As in Slurm, the path is relative to the first file, whichever file includes it.
            included = path.parent / include[1]
            files.append(
                _logical_lines(_read_include(included, location, seen), clip(str(included)))
            )
        elif switch := _parse_switch(location, line):
            yield switch


def parse_scontrol_output(text: str, command: str) -> Iterator[Switch]:
    """Yield the switches that `scontrol show topology` printed.

    It skips rings, toruses and other lines, and any keys that a later Slurm has added.
    """
    for location, line in _logical_lines(text, command):
        is_switch = line.startswith(("SwitchName=", "BlockName="))
        if is_switch and (switch := _parse_switch(location, line, is_strict=False)):
            yield switch


def _read_include(path: Path, location: str, seen: set[str]) -> str:
    if not os.path.isfile(path):
        raise PreflightError(f"{location}: there is no file {clip(str(path))} to include")
    if os.path.realpath(path) in seen:
        raise PreflightError(f"{location}: {clip(str(path))} is included twice; remove one Include")
    if len(seen) > MAX_INCLUDES:
        raise PreflightError(f"{location}: more than {MAX_INCLUDES} included files; join them")
    seen.add(os.path.realpath(path))
    return read_text(path)


def _logical_lines(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Yield each line's location and text, without comments and joined to its continuations."""
    parts: list[str] = []
    for number, raw_line in enumerate([*text.splitlines(), ""], start=1):
        part = _ESCAPE_OR_COMMENT.sub(lambda match: match[0] if match[1] else "", raw_line).rstrip()
        continues = (len(part) - len(part.rstrip("\\"))) % 2 == 1
        parts.append(part[:-1] if continues else part)
        if not continues:
            if line := re.sub(r"\\(.)", r"\1", "".join(parts)).strip():
                yield f"{source}: line {number - len(parts) + 1}", line
            parts = []


def _parse_switch(location: str, line: str, is_strict: bool = True) -> Switch | None:
    """Parse one line. Return None for a valid line that defines no switch or block."""
    settings, end = {}, 0
    while setting := _SETTING.match(line, end):
        settings[setting[1].lower()], end = setting[2] or setting[3] or "", setting.end()
    first = next(iter(settings), "")
    if first not in _KEYS:
        raise PreflightError(
            f"{location}: '{clip(line, 40)}' is not a topology line; each starts with "
            "SwitchName=, BlockName=, BlockSizes= or Include"
        )
    if is_strict and end < len(line):
        raise PreflightError(
            f"{location}: '{clip(line[end:], 40)}' is not Key=value; a list must have no spaces"
        )
    if is_strict and (unknown := settings.keys() - _KEYS[first] - {first}):
        raise PreflightError(
            f"{location}: unknown key '{clip(min(unknown), 40)}'; "
            "a switch has Nodes= or Switches=, and a block has Nodes="
        )
    nodes, children = settings.get("nodes", ""), settings.get("switches", "")
    if nodes and children and "level" not in settings:  # scontrol adds all the nodes below
        raise PreflightError(f"{location}: a switch has both Nodes= and Switches=; keep one")
    if first in ("switchname", "blockname"):
        return Switch(location, settings[first], "" if children else nodes, children)
    return None
