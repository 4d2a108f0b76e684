"""Finds and reads Slurm's topology, in a file or through `scontrol`."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from preflight.machine.commands import Commands
from preflight.machine.readings import Gap
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.scheduler.slurm.topology_conf import read_conf, read_shown, read_text
from preflight.scheduler.topology import Switches, switches_above, switches_of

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
    """Returns the switches above each node in a topology.conf or topology.yaml, its leaf first.

    `preferred` names one of a YAML file's topologies, and is asked only if there are several.
    """
    text = read_text(path)
    start = _FIRST_CHARACTER.search(text)
    if path.suffix.lower() in (".yaml", ".yml") or (start and start[1] in "-[%"):
        # PyYAML is slow to import.
        from preflight.scheduler.slurm.topology_yaml import read_yaml

        return switches_above(read_yaml(text, clip(str(path)), preferred))
    return switches_above(read_conf(text, path))


def find_switches(
    named: Path | None, nodes: Iterable[str], scontrol: str | None
) -> tuple[Switches, list[str]]:
    """Returns the switches above those of `nodes` that the topology has, and notes for the user.

    Only a `named` file's faults are errors. Without one, a Slurm job uses Slurm's own topology.
    """
    preferred = cache(lambda: _topology_of_partition(scontrol))
    if named:
        return switches_of(nodes, read_file(named, preferred), str(named))
    if not (os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")):
        return {}, []
    sources: dict[str, Callable[[], Switches]] = {}
    if path := _slurms_file():
        sources[str(path)] = lambda: read_file(path, preferred)
    sources["Slurm's topology"] = lambda: _ask_slurm(scontrol, preferred())
    notes = []
    for source, read in sources.items():
        try:
            topology = read()
        except PreflightError as error:
            notes.append(f"A topology was not used: {error}")
        else:
            switches, lacking = switches_of(nodes, topology, source) if topology else ({}, [])
            return switches, notes + lacking
    return {}, notes


def _slurms_file() -> Path | None:
    """Beside the slurm.conf in use, and nowhere else: another folder may be another cluster's."""
    named = [Path(conf)] if (conf := os.environ.get("SLURM_CONF")) else []
    for main in (*named, *(Path(folder, "slurm.conf") for folder in USUAL_FOLDERS)):
        files = [main.parent / name for name in FILE_NAMES]
        if (file := next(filter(os.path.isfile, files), None)) or os.path.isfile(main):
            return file
    return None


def _topology_of_partition(scontrol: str | None) -> str | None:
    partition = os.environ.get("SLURM_JOB_PARTITION")
    try:
        shown = _show(scontrol, "partition", partition) if partition else ""
    except PreflightError:
        return None
    name = re.search(r"(?<!\S)Topology=([^\s(]\S*)", shown)
    return name[1] if name else None


def _ask_slurm(scontrol: str | None, name: str | None) -> Switches:
    if "SLURM_TOPO_LEN" in os.environ:
        raise PreflightError("SLURM_TOPO_LEN cuts scontrol's lines short; unset it")
    shown = _show(scontrol, "topology", *[name] if name else [])
    return switches_above(read_shown(shown, "`scontrol show topology`"))


def _show(scontrol: str | None, *what: str) -> str:
    """Runs `scontrol show`. Returns nothing where there is no scontrol, as in most containers."""
    if scontrol is None:
        return ""
    output = Commands().run("scontrol", [scontrol, "show", *what], SCONTROL_SECONDS)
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
