"""The switches above each node, by the site's topology file and by fabric runs.

Each source is one note that names a leaf's switches once, so that reading it all is cheap.
"""

from collections import defaultdict

from sqlalchemy import Connection

from preflight.model.fabric import FabricRun
from preflight.model.report import Record
from preflight.scheduler.topology import Switches, switches_of
from preflight_server.store import nodes, singletons

FILE_NOTE, RUNS_NOTE = "switches-of-file", "switches-of-runs"


class Leaf(Record):
    switches: list[str]  # itself, and then those above it
    nodes: list[str]


class Layout(Record):
    leaves: tuple[Leaf, ...] = ()


def load(connection: Connection) -> Switches:
    """Each node's switches, its leaf first. The nodes of one leaf share one list.

    It lacks the nodes that neither source places, and has some that may never have reported.
    """
    of_runs, of_file = _load(connection, RUNS_NOTE), load_file(connection)
    if not of_file:
        return of_runs
    # The file may have a node's short name where we have its full one, or the reverse.
    others = {*nodes.all_names(connection), *of_runs} - of_file.keys()
    renamed = switches_of(others, of_file, "")[0] if others else {}
    return of_runs | of_file | renamed


def learn_from(connection: Connection, run: FabricRun) -> None:
    """A node that the run lacks, or gives no switch, stays where it was."""
    if placed := {node: above for node in run.nodes if (above := run.switches.get(node))}:
        known = _load(connection, RUNS_NOTE)
        if not placed.items() <= known.items():
            _save(connection, RUNS_NOTE, known | placed)


def load_file(connection: Connection) -> Switches:
    return _load(connection, FILE_NOTE)


def save_file(connection: Connection, switches: Switches) -> None:
    _save(connection, FILE_NOTE, switches)


def _load(connection: Connection, note: str) -> Switches:
    leaves = singletons.load(connection, note, Layout).leaves
    return {node: leaf.switches for leaf in leaves for node in leaf.nodes}


def _save(connection: Connection, note: str, switches: Switches) -> None:
    below = defaultdict(list)
    for node, above in switches.items():
        below[tuple(above)].append(node)
    leaves = [Leaf(switches=list(above), nodes=names) for above, names in below.items()]
    singletons.save(connection, note, Layout(leaves=tuple(leaves)))
