"""Works out which switches are above each node, from a list of switches."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.base_record import clip
from preflight.model.errors import PreflightError
from preflight.model.units import format_count

MAX_LEVELS = 8
MAX_LINKS = 300_000  # 16,384 nodes on a leaf for each of 16 rails, and the switches above

Switches = dict[str, list[str]]  # the switches above each node, its leaf first


class Switch(NamedTuple):
    """A switch as a topology lists it. A block counts as a leaf switch."""

    location: str  # its file and line
    name: str
    nodes: str = ""  # a host list, like the children
    children: str = ""


def switches_above(listed: Iterable[Switch]) -> Switches:
    """Return each node's leaf and then the switches above that, as far as `MAX_LEVELS`."""
    locations: dict[str, str] = {}
    nodes: Switches = {}
    children: Switches = {}
    links = 0
    for switch in listed:
        name = clip(switch.name)
        if not name:
            raise PreflightError(f"{switch.location}: a switch or block has no name; give it one")
        if name in locations:
            raise PreflightError(f"{switch.location}: {name} is defined twice; rename one")
        locations[name] = switch.location
        try:
            nodes[name] = hostlist.expand(switch.nodes) if switch.nodes.strip() else []
            children[name] = _parse_switch_names(switch.children)
        except PreflightError as error:
            raise PreflightError(f"{switch.location}: {error}") from error
        links += len(nodes[name]) + len(children[name])
        if links > MAX_LINKS:
            raise PreflightError(
                f"{switch.location}: more than {MAX_LINKS:,} nodes and child switches in all; "
                "look for a mistyped range"
            )
    _validate_links(children, locations)
    parents = _choose_parents(children)
    return {node: _path_to_root(leaf, parents) for node, leaf in _choose_parents(nodes).items()}


def look_up_switches(
    nodes: Iterable[str], topology: Switches, source: str
) -> tuple[Switches, list[str]]:
    """Return the switches above each of `nodes`, and a note if some have none.

    A node matches whether its domain is given in `nodes`, in the topology, or in both.
    """
    by_short_name: dict[str, list[str] | None] = {}
    for name, above in topology.items():
        short = name.partition(".")[0]
        by_short_name[short] = None if short in by_short_name else above
    found, unlisted = {}, []
    for node in nodes:
        short = node.partition(".")[0]
        if switches := topology.get(node) or topology.get(short) or by_short_name.get(node):
            found[node] = switches
        else:
            unlisted.append(node)
    if not unlisted:
        return found, []
    return found, [
        f"{clip(source)} gives no switch for {format_count(len(unlisted), 'node')}, so a fault in "
        f"their uplinks cannot be found: {clip(hostlist.fold(unlisted), 1000)}"
    ]


def _parse_switch_names(text: str) -> list[str]:
    """Parse a list of switches. Their names, as from ibnetdiscover, need not be host names."""
    if "[" in text or "]" in text:
        return hostlist.expand(text)
    return [clip(name) for name in dict.fromkeys(text.replace(",", " ").split())]


def _validate_links(children: Switches, locations: Mapping[str, str]) -> None:
    """Refuse a child switch that is not defined, and a switch that is below itself."""
    for name, below in children.items():
        if unknown := next((child for child in below if child not in locations), None):
            raise PreflightError(
                f"{locations[name]}: {name} has the child {unknown}, which is not defined; "
                "define it, or remove it"
            )
    try:
        graphlib.TopologicalSorter(children).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        raise PreflightError(
            f"{locations[cycle[0]]}: {cycle[0]} is below itself ({clip(' > '.join(cycle), 120)}); "
            "list only lower switches as children"
        ) from error


def _choose_parents(members: Switches) -> dict[str, str]:
    """Return one switch above each member: that with the fewest members, then the first by name.

    The smallest switch says the most about which nodes are near each other. Members of the same
    switches all get the same one.
    """
    chosen: dict[str, str] = {}
    for name in sorted(members, key=lambda name: (len(members[name]), name)):
        for member in members[name]:
            chosen.setdefault(member, name)
    return chosen


def _path_to_root(leaf: str, parents: Mapping[str, str]) -> list[str]:
    path = [leaf]
    while path[-1] in parents and len(path) < MAX_LEVELS:
        path.append(parents[path[-1]])
    return path
