"""Stores the switches above each node, from a topology file, the scheduler and fabric runs.

Each source is one record that names a leaf's switches once, so that reading it all is cheap.
"""

import hashlib
from collections import defaultdict

from sqlalchemy import Connection

from preflight.model.base_record import MAX_LABEL, Record
from preflight.model.fabric import FabricRun
from preflight.scheduler.topology import Switches, look_up_switches
from preflight_server.store import nodes, singletons

FROM_FILE_KEY, FROM_RUNS_KEY = "switches-of-file", "switches-of-runs"
FROM_SCHEDULER_KEY = "switches-of-scheduler"


class Leaf(Record):
    """A leaf switch and its nodes."""

    switches: list[str]  # the leaf itself, then those above it
    nodes: list[str]


class Layout(Record):
    """The leaf switches that one source knows of."""

    leaves: tuple[Leaf, ...] = ()


def load(connection: Connection) -> Switches:
    """Return each node's switches, its leaf first. The file counts most, and fabric runs least.

    Nodes that no source mentions are missing, and some may never have reported. The nodes of
    one leaf share one list.
    """
    learnt = _load(connection, FROM_RUNS_KEY) | _load(connection, FROM_SCHEDULER_KEY)
    if not (from_file := load_file(connection)):
        return learnt
    # The file may have a node's short name where we have its full one, or the reverse.
    others = {*nodes.all_names(connection), *learnt} - from_file.keys()
    renamed = look_up_switches(others, from_file, "")[0] if others else {}
    return learnt | from_file | renamed


def save_from_run(connection: Connection, run: FabricRun) -> None:
    """Store the switches that a fabric run gives for its nodes. Other nodes keep theirs.

    A run may only repeat what we told it, and that must not outlive the label that it came from.
    """
    known = load(connection)
    given = {node: above for node in run.nodes if (above := run.switches.get(node))}
    if news := {node: above for node, above in given.items() if above != known.get(node)}:
        _save(connection, FROM_RUNS_KEY, _load(connection, FROM_RUNS_KEY) | news)


def save_from_scheduler(connection: Connection, switches: Switches) -> None:
    """Store the switches that the scheduler lists its nodes with, if they have changed."""
    switches = {node: list(map(_shorten, above)) for node, above in switches.items()}
    if switches != _load(connection, FROM_SCHEDULER_KEY):
        _save(connection, FROM_SCHEDULER_KEY, switches)


def load_file(connection: Connection) -> Switches:
    """Return the switches that were last read from the topology file."""
    return _load(connection, FROM_FILE_KEY)


def save_file(connection: Connection, switches: Switches) -> None:
    """Store the switches that were read from the topology file."""
    _save(connection, FROM_FILE_KEY, switches)


def _shorten(name: str) -> str:
    """Return a name that fits in a fabric run, and still differs from all others."""
    if len(name) <= MAX_LABEL:
        return name
    start = f"{hashlib.sha256(name.encode()).hexdigest()[:12]}..."
    return start + name[len(start) - MAX_LABEL :]


def _load(connection: Connection, key: str) -> Switches:
    leaves = singletons.load(connection, key, Layout).leaves
    return {node: leaf.switches for leaf in leaves for node in leaf.nodes}


def _save(connection: Connection, key: str, switches: Switches) -> None:
    below = defaultdict(list)
    for node, above in switches.items():
        below[tuple(above)].append(node)
    leaves = [Leaf(switches=list(above), nodes=names) for above, names in below.items()]
    singletons.save(connection, key, Layout(leaves=tuple(leaves)))
