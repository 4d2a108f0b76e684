"""Finds configuration drift: nodes that each look fine alone, but differ from their group."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from preflight.model import hostlist
from preflight.model.comparisons import Drift
from preflight.model.report import Inventory

NONE = "none"

NodesWithConfiguration = tuple[Sequence[str], dict[str, str]]


def find_drift(inventories: Iterable[tuple[Sequence[str], Inventory]]) -> list[Drift]:
    """List the versions and settings in which nodes differ from most others with their GPU model.

    One inventory may stand for all the nodes that have its `configuration_id`.
    """
    groups: dict[str, list[NodesWithConfiguration]] = defaultdict(list)
    for nodes, inventory in inventories:
        groups[_group_name(inventory)].append((nodes, extract_configuration(inventory)))
    return [drift for group in sorted(groups) for drift in _drift_within(group, groups[group])]


def configuration_id(inventory: Inventory) -> str:
    """Return a hash that is equal for inventories between which there is no drift."""
    text = json.dumps([_group_name(inventory), extract_configuration(inventory)], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def extract_configuration(inventory: Inventory) -> dict[str, str]:
    """Return the versions and settings that are compared between nodes."""
    return inventory.software | {
        "gpu count": str(len(inventory.gpus)),
        "gpu partition": _join_distinct(gpu.partition for gpu in inventory.gpus),
        "nic count": str(len(inventory.nics)),
        "nic mtu": _join_distinct(nic.mtu for nic in inventory.nics),
        "nic_firmware": _join_distinct(nic.firmware for nic in inventory.nics),
        "numa nodes": str(len(inventory.numa_nodes)),
    }


def _drift_within(group: str, members: Sequence[NodesWithConfiguration]) -> Iterable[Drift]:
    for subject in sorted({subject for _, configuration in members for subject in configuration}):
        nodes_by_value: dict[str, list[str]] = defaultdict(list)
        for nodes, configuration in members:
            nodes_by_value[configuration.get(subject, NONE)] += nodes
        commonest, *others = sorted(
            nodes_by_value, key=lambda value: (-len(nodes_by_value[value]), value)
        )
        for value in others:
            names = hostlist.fold(nodes_by_value[value])
            yield Drift(group=group, subject=subject, expected=commonest, found=value, nodes=names)


def _group_name(inventory: Inventory) -> str:
    return _join_distinct(gpu.model for gpu in inventory.gpus) if inventory.gpus else "no GPU"


def _join_distinct(values: Iterable[object]) -> str:
    return ", ".join(sorted({str(value) for value in values if value is not None})) or NONE
