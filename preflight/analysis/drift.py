"""Finds configuration drift: nodes that each look fine alone, but differ from their group."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from preflight.model import hostlist
from preflight.model.comparisons import Drift
from preflight.model.report import Inventory

NONE = "none"
NO_GPU = "no GPU"
# Either of these shows that a node was built for GPUs, even if none was ever seen in it.
GPU_DRIVERS = {"amdgpu", "nvidia"}
MIN_RAILS = 4
MAX_TIED = 4  # of the values that tie, how many a row is compared with

Member = tuple[Sequence[str], Inventory]  # nodes, and the inventory that stands for them all


class _Setting(NamedTuple):
    """A node's value of one version or setting, and its parts that have another."""

    usual: str
    exceptions: tuple[tuple[str, str], ...] = ()  # each a part and its value

    def __str__(self) -> str:
        others = ", ".join(f"{value} on {part}" for part, value in self.exceptions)
        return f"{self.usual} ({others})" if others else self.usual

    def value_for(self, part: str) -> str:
        return dict(self.exceptions).get(part, self.usual)


def find_drift(
    inventories: Iterable[Member], missing: Mapping[str, Inventory] | None = None
) -> list[Drift]:
    """List the versions and settings in which nodes differ from others with their GPU model.

    One inventory may stand for all the nodes that have its `configuration_id`. `missing` has the
    parts that nodes have lost, so that one with no GPU left is still compared with its group.
    """
    groups = _group(list(inventories), missing or {})
    return [drift for group in sorted(groups) for drift in _drift_within(group, groups[group])]


def configuration_id(inventory: Inventory) -> str:
    """Return a hash that is equal for inventories between which there is no drift."""
    text = json.dumps([str(_model(inventory)), extract_configuration(inventory)], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def extract_configuration(inventory: Inventory) -> dict[str, str]:
    """Return the versions and settings of a node, apart from the model of its GPUs."""
    settings = _settings(inventory)
    return {subject: str(settings[subject]) for subject in settings if subject != "gpu model"}


def _values_by_part(inventory: Inventory) -> dict[str, dict[str, str]]:
    """Return each part's value of the settings that every GPU or NIC has for itself."""
    gpus, nics = inventory.gpus, inventory.nics
    return {
        "gpu model": {gpu.pci: gpu.model for gpu in gpus if gpu.model is not None},
        "gpu partition": {gpu.pci: gpu.partition for gpu in gpus if gpu.partition is not None},
        "nic mtu": {nic.name: str(nic.mtu) for nic in nics if nic.mtu is not None},
        "nic_firmware": {nic.name: nic.firmware for nic in nics if nic.firmware is not None},
    }


def _settings(inventory: Inventory) -> dict[str, _Setting]:
    of_node = inventory.software | {
        "gpu count": str(len(inventory.gpus)),
        "nic count": str(len(inventory.nics)),
        "numa nodes": str(len(inventory.numa_nodes)),
    }
    of_parts = {name: _summarise(values) for name, values in _values_by_part(inventory).items()}
    return {subject: _Setting(value) for subject, value in of_node.items()} | of_parts


def _summarise(values: Mapping[str, str]) -> _Setting:
    counts = Counter(values.values())
    usual = min(counts, key=lambda value: (-counts[value], value), default=NONE)
    return _Setting(usual, tuple(item for item in sorted(values.items()) if item[1] != usual))


def _model(inventory: Inventory) -> _Setting:
    models = _values_by_part(inventory)["gpu model"]
    return _summarise(models) if inventory.gpus else _Setting(NO_GPU)


def _group(members: Sequence[Member], missing: Mapping[str, Inventory]) -> dict[str, list[Member]]:
    """Group nodes by the model of their GPUs, or of those that they should have."""
    groups = defaultdict[str, list[Member]](list)
    models_by_nic_count = defaultdict[int, Counter[str]](Counter)
    for nodes, inventory in members:
        if inventory.gpus:
            model = _model(inventory).usual
            groups[model].append((nodes, inventory))
            models_by_nic_count[len(inventory.nics)][model] += len(nodes)
    for nodes, inventory in members:
        if inventory.gpus:
            continue
        is_gpu_node = len(inventory.nics) >= MIN_RAILS or GPU_DRIVERS & inventory.software.keys()
        alike = models_by_nic_count[len(inventory.nics)]
        likely = alike.most_common(1)[0][0] if is_gpu_node and alike else NO_GPU
        by_model = defaultdict(list)
        for node in nodes:
            has_lost_gpus = node in missing and missing[node].gpus
            by_model[_model(missing[node]).usual if has_lost_gpus else likely].append(node)
        for model, names in by_model.items():
            groups[model].append((names, inventory))
    return groups


def _drift_within(group: str, members: Sequence[Member]) -> Iterator[Drift]:
    settings = [_settings(inventory) for _, inventory in members]
    for subject in sorted(set().union(*settings)):
        by_setting = defaultdict[_Setting, list[Member]](list)
        for (nodes, inventory), own in zip(members, settings, strict=True):
            # Of a node without GPUs, the count says all that there is to say about them.
            if inventory.gpus or subject == "gpu count" or not subject.startswith("gpu"):
                by_setting[own.get(subject, _Setting(NONE))].append((nodes, inventory))
        if len(by_setting) > 1:
            yield from _compare(group, subject, by_setting)


def _compare(
    group: str, subject: str, by_setting: Mapping[_Setting, Sequence[Member]]
) -> Iterator[Drift]:
    """Yield the nodes that lack the commonest setting. If several are as common, yield all."""
    counts = {key: sum(len(nodes) for nodes, _ in members) for key, members in by_setting.items()}
    ranked, most = sorted(counts, key=lambda key: (-counts[key], key)), max(counts.values())
    commonest = [setting for setting in ranked if counts[setting] == most]
    # A node with one odd part does not tie with a node whose parts all agree with its others.
    commonest = [s for s in commonest if not (s.exceptions and _Setting(s.usual) in commonest)]
    for setting in ranked:
        if not (others := [other for other in commonest[:MAX_TIED] if other != setting]):
            continue
        nodes_by_difference = defaultdict[tuple[str, str, tuple[str, ...]], list[str]](list)
        for nodes, inventory in by_setting[setting]:
            values = _values_by_part(inventory).get(subject, {})
            if difference := _difference(setting, others, values):
                nodes_by_difference[difference] += nodes
        for (found, expected, parts), names in nodes_by_difference.items():
            yield Drift(
                group=group,
                subject=subject,
                expected=expected,
                found=found,
                nodes=hostlist.fold(names),
                parts=list(parts),
                expected_on=most * len(others),
                compared=sum(counts.values()),
                is_tie=len(commonest) > 1,
            )


def _difference(
    own: _Setting, others: Sequence[_Setting], values: Mapping[str, str]
) -> tuple[str, str, tuple[str, ...]] | None:
    """Return what a node has, what the others have, and the parts if only some of them differ."""
    if len(others) == 1 and values:
        odd = sorted(part for part in values if values[part] != others[0].value_for(part))
        if not odd:  # it only lacks a part, which the counts show
            return None
        if len(odd) < len(values):
            found = ", ".join(sorted({values[part] for part in odd}))
            return found, ", ".join(sorted(set(map(others[0].value_for, odd)))), tuple(odd)
    return str(own), " or ".join(map(str, others)), ()
