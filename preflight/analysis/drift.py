"""Configuration drift: nodes that each look fine alone, and differ from their group."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from preflight.model import hostlist
from preflight.model.comparisons import Drift
from preflight.model.report import Inventory

NONE = "none"

Alike = tuple[Sequence[str], dict[str, str]]  # nodes, and the configuration that they share


def find_drift(inventories: Iterable[tuple[Sequence[str], Inventory]]) -> list[Drift]:
    """A group is the nodes with one GPU model. What most of them have is what is expected.

    One inventory may stand for all the nodes that have its `configuration_id`.
    """
    groups: dict[str, list[Alike]] = defaultdict(list)
    for nodes, inventory in inventories:
        groups[_group(inventory)].append((nodes, configuration_of(inventory)))
    return [drift for group in sorted(groups) for drift in _drift_within(group, groups[group])]


def configuration_id(inventory: Inventory) -> str:
    """The same for inventories between which there is no drift, whatever else differs."""
    text = json.dumps([_group(inventory), configuration_of(inventory)], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _drift_within(group: str, kinds: Sequence[Alike]) -> Iterable[Drift]:
    for subject in sorted({subject for _, settings in kinds for subject in settings}):
        having: dict[str, list[str]] = defaultdict(list)
        for nodes, settings in kinds:
            having[settings.get(subject, NONE)] += nodes
        usual, *others = sorted(having, key=lambda value: (-len(having[value]), value))
        for value in others:
            names = hostlist.fold(having[value])
            yield Drift(group=group, subject=subject, expected=usual, found=value, nodes=names)


def _group(inventory: Inventory) -> str:
    return _listed(gpu.model for gpu in inventory.gpus) if inventory.gpus else "no GPU"


def configuration_of(inventory: Inventory) -> dict[str, str]:
    return inventory.software | {
        "gpu count": str(len(inventory.gpus)),
        "gpu partition": _listed(gpu.partition for gpu in inventory.gpus),
        "nic count": str(len(inventory.nics)),
        "nic mtu": _listed(nic.mtu for nic in inventory.nics),
        "nic_firmware": _listed(nic.firmware for nic in inventory.nics),
        "numa nodes": str(len(inventory.numa_nodes)),
    }


def _listed(values: Iterable[object]) -> str:
    return ", ".join(sorted({str(value) for value in values if value is not None})) or NONE
