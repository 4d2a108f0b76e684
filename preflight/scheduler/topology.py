"""Works out which switches are above each node, from a list of switches."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.errors import PreflightError
from preflight.model.report import clip
from preflight.model.units import counted

MAX_LEVELS = 8
MAX_LINKS = 300_000  # 16,384 nodes on a leaf for each of 16 rails, and the switches above

Switches = dict[str, list[str]]


class Switch(NamedTuple):
    """A switch as a topology lists it. A block counts as a leaf switch."""

    place: str  # its file and line
    name: str
    nodes: str = ""  # a host list, like the children
    children: str = ""


def switches_above(listed: Iterable[Switch]) -> Switches:
    """Returns each node's leaf and then the switches above that, as far as `MAX_LEVELS`."""
    places: dict[str, str] = {}
    nodes: Switches = {}
    children: Switches = {}
    links = 0
    for switch in listed:
        name = clip(switch.name)
        if not name:
            raise PreflightError(f"{switch.place}: a switch or block has no name; give it one")
        if name in places:
            raise PreflightError(f"{switch.place}: {name} is defined twice; rename one")
        places[name] = switch.place
        try:
            nodes[name] = hostlist.expand(switch.nodes) if switch.nodes.strip() else []
            children[name] = _switch_names(switch.children)
        except PreflightError as error:
            raise PreflightError(f"{switch.place}: {error}") from error
        links += len(nodes[name]) + len(children[name])
        if links > MAX_LINKS:
            raise PreflightError(
                f"{switch.place}: more than {MAX_LINKS:,} nodes and child switches in all; "
                "look for a mistyped range"
            )
    _refuse_broken_links(children, places)
    parents = _one_above_each(children)
    return {node: _upwards(leaf, parents) for node, leaf in _one_above_each(nodes).items()}


def switches_of(
    nodes: Iterable[str], topology: Switches, source: str
) -> tuple[Switches, list[str]]:
    """Returns the switches above each of `nodes`, and a note if some have none.

    Either side may know a node by its full name, where the other has the short one.
    """
    by_short_name: dict[str, list[str] | None] = {}
    for name, above in topology.items():
        short = name.partition(".")[0]
        by_short_name[short] = None if short in by_short_name else above
    found, lacking = {}, []
    for node in nodes:
        short = node.partition(".")[0]
        if switches := topology.get(node) or topology.get(short) or by_short_name.get(node):
            found[node] = switches
        else:
            lacking.append(node)
    if not lacking:
        return found, []
    return found, [
        f"{clip(source)} gives no switch for {counted(len(lacking), 'node')}, so no uplink of "
        f"theirs can be blamed: {clip(hostlist.fold(lacking), 1000)}"
    ]


def _switch_names(written: str) -> list[str]:
    """A switch's name may hold what a host's may not, as those from ibnetdiscover do."""
    if "[" in written or "]" in written:
        return hostlist.expand(written)
    return [clip(name) for name in dict.fromkeys(written.replace(",", " ").split())]


def _refuse_broken_links(children: Switches, places: Mapping[str, str]) -> None:
    for name, below in children.items():
        if unknown := next((child for child in below if child not in places), None):
            raise PreflightError(
                f"{places[name]}: {name} has the child {unknown}, which is not defined; "
                "define it, or take it out"
            )
    try:
        graphlib.TopologicalSorter(children).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise PreflightError(
            f"{places[cycle[0]]}: {cycle[0]} is below itself ({clip(' > '.join(cycle), 120)}); "
            "list only lower switches as children"
        ) from error


def _one_above_each(members: Switches) -> dict[str, str]:
    """Of several, the one with the fewest members, and then the first by name.

    The narrowest says most about who is near. Members of the same switches get the same one.
    """
    chosen: dict[str, str] = {}
    for name in sorted(members, key=lambda name: (len(members[name]), name)):
        for member in members[name]:
            chosen.setdefault(member, name)
    return chosen


def _upwards(leaf: str, parents: Mapping[str, str]) -> list[str]:
    path = [leaf]
    while path[-1] in parents and len(path) < MAX_LEVELS:
        path.append(parents[path[-1]])
    return path
