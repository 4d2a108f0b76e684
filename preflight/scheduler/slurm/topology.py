"""Finds and reads Slurm's topology, in a file or through `scontrol`."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from preflight.machine.commands import CommandRunner
from preflight.machine.readings import Gap
from preflight.model.errors import PreflightError
from preflight.model.record import clip
from preflight.scheduler.slurm.topology_conf import parse_conf, parse_scontrol_output, read_text
from preflight.scheduler.topology import Switches, look_up_switches, switches_above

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


def read_file(path: Path, preferred: Callable[[], str | None] = lambda: None) -> Switches:
    """Return the switches above each node in a topology.conf or topology.yaml, its leaf first.

    `preferred` names one of a YAML file's topologies, and is asked only if there are several.
    """
    text = read_text(path)
    start = _FIRST_CHARACTER.search(text)
    if path.suffix.lower() in (".yaml", ".yml") or (start and start[1] in "-[%"):
        # PyYAML is slow to import.
        from preflight.scheduler.slurm.topology_yaml import parse_yaml

        return switches_above(parse_yaml(text, clip(str(path)), preferred))
    return switches_above(parse_conf(text, path))


def find_switches(
    file: Path | None, nodes: Iterable[str], scontrol: str | None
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
            switches, missing_notes = (
                look_up_switches(nodes, topology, source) if topology else ({}, [])
            )
            return switches, notes + missing_notes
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


def _partition_topology_name(scontrol: str | None) -> str | None:
    """Return the name of the topology that this job's partition uses, if Slurm gives one."""
    partition = os.environ.get("SLURM_JOB_PARTITION")
    try:
        output = _scontrol_show(scontrol, "partition", partition) if partition else ""
    except PreflightError:
        return None
    name = re.search(r"(?<!\S)Topology=([^\s(]\S*)", output)
    return name[1] if name else None


def _query_topology(scontrol: str | None, name: str | None) -> Switches:
    if "SLURM_TOPO_LEN" in os.environ:
        raise PreflightError("SLURM_TOPO_LEN cuts scontrol's lines short; unset it")
    output = _scontrol_show(scontrol, "topology", *([name] if name else []))
    return switches_above(parse_scontrol_output(output, "`scontrol show topology`"))


def _scontrol_show(scontrol: str | None, *what: str) -> str:
    """Run `scontrol show`. Return nothing where there is no scontrol, as in most containers."""
    if scontrol is None:
        return ""
    output = CommandRunner().run("scontrol", [scontrol, "show", *what], SCONTROL_SECONDS)
    command = f"`scontrol show {what[0]}`"
    if isinstance(output, Gap):
        if output.kind == "absent":
            return ""
        raise PreflightError(f"{command}: {output.why}")
    if output.hung:
        raise PreflightError(f"{command} did not answer in {SCONTROL_SECONDS} s")
    if output.code:
        raise PreflightError(f"{command} failed: {clip(output.complaint)}")
    return output.stdout
