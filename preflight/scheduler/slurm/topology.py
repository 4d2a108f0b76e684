"""Finds Slurm's topology, and parses topology.conf and `scontrol show topology` alike."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.text_decoding import decode
from preflight.model.units import MIB, format_size
from preflight.scheduler.protocol import SchedulerError
from preflight.scheduler.slurm.scontrol import Scontrol
from preflight.scheduler.topology import Switch, Switches, look_up_switches, switches_above

SCONTROL_SECONDS = 5
FILE_NAMES = ("topology.yaml", "topology.conf")  # Slurm ignores the second if it has the first
# Where packages and builds keep slurm.conf, and then where a configless slurmd caches it.
USUAL_FOLDERS = (
    "/etc/slurm",
    "/etc/slurm-llnl",
    "/usr/local/etc",
    "/opt/slurm/etc",
    "/run/slurm/conf",
    "/var/spool/slurmd/conf-cache",
)

_FIRST_CHARACTER = re.compile(r"^[^\S\r\n]*([^#\s])", re.M)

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


def read_file(path: Path, preferred: Callable[[], str | None] = lambda: None) -> Switches:
    """Return the switches above each node in a topology.conf or topology.yaml, its leaf first.

    `preferred` names one of a YAML file's topologies, and is asked only if there are several.
    """
    text = _read_text(path)
    start = _FIRST_CHARACTER.search(text)
    if path.suffix.lower() in (".yaml", ".yml") or (start and start[1] in "-[%"):
        # PyYAML is slow to import.
        from preflight.scheduler.slurm.topology_yaml import parse_yaml

        return switches_above(parse_yaml(text, clip(str(path)), preferred))
    return switches_above(_parse_conf(text, path))


def find_switches(
    file: Path | None, nodes: Iterable[str], scontrol: Scontrol
) -> tuple[Switches, list[str]]:
    """Return the switches above those of `nodes` that the topology has, and notes for the user.

    A mistake in `file` is an error. With no `file`, a Slurm job uses Slurm's own topology, and a
    mistake in that is only a note.
    """
    preferred = cache(lambda: _partition_topology_name(scontrol))
    if file:
        return look_up_switches(nodes, read_file(file, preferred), str(file))
    if not (os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")):
        return {}, []
    sources: dict[str, Callable[[], Switches]] = {}
    if path := _find_topology_file():
        sources[str(path)] = lambda: read_file(path, preferred)
    sources["Slurm's topology"] = lambda: _query_topology(scontrol, preferred())
    notes = []
    for source, read in sources.items():
        try:
            topology = read()
        except PreflightError as error:
            notes.append(f"A topology could not be read, and was ignored: {error}")
        else:
            switches, unlisted = look_up_switches(nodes, topology, source) if topology else ({}, [])
            return switches, notes + unlisted
    return {}, notes


def _find_topology_file() -> Path | None:
    """Return the topology file beside the slurm.conf in use. Any other may be another cluster's."""
    conf_files = [Path(folder, "slurm.conf") for folder in USUAL_FOLDERS]
    if slurm_conf := os.environ.get("SLURM_CONF"):
        conf_files.insert(0, Path(slurm_conf))
    for conf_file in conf_files:
        candidates = [conf_file.parent / name for name in FILE_NAMES]
        found = next(filter(os.path.isfile, candidates), None)
        if found or os.path.isfile(conf_file):
            return found
    return None


def _partition_topology_name(scontrol: Scontrol) -> str | None:
    """Return the name of the topology that this job's partition uses, if Slurm gives one."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    try:
        output = _scontrol_show(scontrol, "partition", partition) if partition else ""
    except SchedulerError:
        return None
    name = re.search(r"(?<!\S)Topology=([^\s(]\S*)", output)
    return name[1] if name else None


def _query_topology(scontrol: Scontrol, name: str | None) -> Switches:
    output = _scontrol_show(scontrol, "topology", *([name] if name else []))
    # Rings, toruses and other lines are skipped, as are any keys that a later Slurm has added.
    switches = (
        _parse_switch(location, line, is_strict=False)
        for location, line in _logical_lines(output, "`scontrol show topology`")
        if line.startswith(("SwitchName=", "BlockName="))
    )
    return switches_above(filter(None, switches))


def _scontrol_show(scontrol: Scontrol, *what: str) -> str:
    """Run `scontrol show`. Return nothing where there is no scontrol, as in most containers."""
    try:
        return replace(scontrol, timeout=SCONTROL_SECONDS).run("show", *what)
    except SchedulerError as error:
        if error.is_not_installed:
            return ""
        raise


def _read_text(path: Path) -> str:
    name = clip(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PreflightError(f"{name}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise PreflightError(f"{name}: larger than the limit of {format_size(MAX_BYTES)}")
    return decode(data)


def _parse_conf(text: str, path: Path) -> Iterator[Switch]:
    """Yield the switches in a topology.conf and the files that it includes."""
    files, seen = [_logical_lines(text, clip(str(path)))], {os.path.realpath(path)}
    while files:
        location, line = next(files[-1], ("", ""))
        if not line:
            files.pop()
        elif include := _INCLUDE.fullmatch(line):
            # As in Slurm, the path is relative to the first file, whichever file includes it.
            included = path.parent / include[1]
            text = _read_include(included, location, seen)
            files.append(_logical_lines(text, clip(str(included))))
        elif switch := _parse_switch(location, line):
            yield switch


def _read_include(path: Path, location: str, seen: set[str]) -> str:
    if not os.path.isfile(path):
        raise PreflightError(f"{location}: there is no file {clip(str(path))} to include")
    if os.path.realpath(path) in seen:
        raise PreflightError(f"{location}: {clip(str(path))} is included twice; remove one Include")
    if len(seen) > MAX_INCLUDES:
        raise PreflightError(f"{location}: more than {MAX_INCLUDES} included files; join them")
    seen.add(os.path.realpath(path))
    return _read_text(path)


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
