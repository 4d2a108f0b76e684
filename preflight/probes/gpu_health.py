"""How each GPU is doing: from sysfs where it says, and from the vendor's library for the rest."""

from dataclasses import dataclass, field, replace
from functools import partial

from preflight.hardware import AMD, NVIDIA
from preflight.machine import Machine
from preflight.machine.watch import Probe
from preflight.probes.amdgpu import read_amdgpu
from preflight.probes.gpu import Gpu, Gpus
from preflight.probes.gpu_library import Answers, ask_library, count, link_states, shares
from preflight.probes.gpu_processes import Holder, probe_holders, sees_every_process
from preflight.probes.gpu_vitals import Vitals
from preflight.probes.kfd import xgmi_peers
from preflight.probes.nvml import nvidia_vitals
from preflight.probes.pci import DEVICES
from preflight.readings import Gap, Reading, known, need

LIBRARIES = {AMD: "amdsmi", NVIDIA: "nvml"}


@dataclass(frozen=True)
class GpuHealth:
    """Each table is by PCI address."""

    vitals: dict[str, Reading[Vitals]] = field(default_factory=dict)
    holders: dict[str, Reading[list[Holder]]] = field(default_factory=dict)
    xgmi_peers: dict[str, Reading[frozenset[str]]] = field(default_factory=dict)
    stuck_libraries: dict[str, float] = field(default_factory=dict)  # seconds, by name
    sees_every_process: bool = False

    def busy_pct(self, address: str) -> Reading[int]:
        missing = Gap("absent", f"the load of {address}", "is not reported")
        vitals = self.vitals.get(address, missing)
        busy = vitals if isinstance(vitals, Gap) else vitals.busy_pct
        return missing if busy is None else busy


def probe_gpu_health(machine: Machine, gpus: Gpus) -> GpuHealth:
    if not gpus.devices:
        return GpuHealth()
    watch = machine.memory.watch
    amd = {gpu.address: gpu for gpu in gpus.devices if gpu.vendor == AMD}
    nvidia = [gpu.address for gpu in gpus.devices if gpu.vendor == NVIDIA]

    def from_sysfs(address: str) -> Vitals:
        return read_amdgpu(machine, amd[address], f"{DEVICES}/{address}")

    # Side by side, so that a wedged driver costs one wait and not one for each source.
    asked = {
        vendor: Probe(LIBRARIES[vendor], partial(ask_library, machine, LIBRARIES[vendor], found))
        for vendor, found in ((AMD, list(amd)), (NVIDIA, nvidia))
        if found
    }
    sysfs = Probe("amdgpu", lambda: watch.each(amd, from_sysfs))
    mesh = Probe("the XGMI mesh", lambda: watch.each(amd, partial(xgmi_peers, machine, gpus.kfd)))
    watch.run(*asked.values(), sysfs, mesh)
    answers = {vendor: need(probe.result) for vendor, probe in asked.items()}

    vitals = {
        address: found
        if isinstance(found, Gap)
        else _with_amdsmi(found, answers[AMD], amd[address])
        for address, found in need(sysfs.result).items()
    }
    stuck = {a.library: a.stuck_seconds for a in answers.values() if a.stuck_seconds}
    holders = Probe(
        "the processes that use the GPUs",
        lambda: probe_holders(machine, gpus, answers.get(NVIDIA)),
        # A hang that is already known must be told before our own time runs out.
        seconds=2 if stuck else 8,
    )
    watch.run(holders)
    addresses = [*amd, *nvidia]
    return GpuHealth(
        vitals=vitals | {address: nvidia_vitals(answers[NVIDIA], address) for address in nvidia},
        holders=dict.fromkeys(addresses, holders.result)
        if isinstance(holders.result, Gap)
        else holders.result,
        xgmi_peers=need(mesh.result),
        stuck_libraries=stuck,
        sees_every_process=bool(nvidia) and sees_every_process(machine),
    )


def _with_amdsmi(vitals: Vitals, amdsmi: Answers, gpu: Gpu) -> Vitals:
    value, replays = partial(amdsmi.value, gpu.address), vitals.pcie_replays
    refusal = known(amdsmi.if_given(gpu.address, "refusal", str))
    if refusal and gpu.is_virtual:  # whose host keeps the metrics to itself
        return vitals
    if refusal and (gpu.spec.partitions or refusal != "NOT_SUPPORTED"):  # every MI300 has them
        why = f"it is older than the amdgpu driver, and answers {refusal} for the GPU's metrics"
        gap = Gap("unreadable", "amdsmi", why, "Update amdsmi to the driver's ROCm release.")
        return replace(vitals, slowdowns=gap, links=gap)
    return replace(
        vitals,
        slowdowns=value("slowdowns", shares),
        links=value("links", link_states),
        pcie_replays=value("pcie_replays", count) if replays is None else replays,
    )
