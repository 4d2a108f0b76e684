"""Reads the NUMA nodes, and whether the kernel moves pages between them."""

import re
from dataclasses import dataclass

from preflight.checks.host.probe import parse_cpu_list, parse_total_memory
from preflight.machine import Machine
from preflight.machine.missing_readings import Gap, Reading

NUMA_NODES = "/sys/devices/system/node"


@dataclass(frozen=True)
class NumaNode:
    """One NUMA node, with its number of CPUs and its memory."""

    id: int
    cpus: Reading[int]
    memory_bytes: Reading[int]


@dataclass(frozen=True)
class Numa:
    """The NUMA nodes, and the value of kernel.numa_balancing."""

    nodes: Reading[list[NumaNode]]
    balancing: Reading[int]


def probe_numa(machine: Machine) -> Numa:
    """Read the NUMA nodes and the balancing setting."""
    balancing = machine.number("/proc/sys/kernel/numa_balancing")
    if isinstance(names := machine.list_dir(NUMA_NODES), Gap):
        return Numa(names, balancing)
    nodes = [_read_node(machine, name) for name in names if re.fullmatch(r"node[0-9]+", name)]
    return Numa(nodes, balancing)


def _read_node(machine: Machine, name: str) -> NumaNode:
    cpus = machine.read(f"{NUMA_NODES}/{name}/cpulist", lambda text: len(parse_cpu_list(text)))
    if isinstance(cpus, Gap):
        cpus = machine.read(f"{NUMA_NODES}/{name}/cpumap", _count_bits)
    memory = machine.read(f"{NUMA_NODES}/{name}/meminfo", parse_total_memory)
    return NumaNode(int(name.removeprefix("node")), cpus, memory)


def _count_bits(mask: str) -> int:
    return int(mask.replace(",", ""), 16).bit_count()
