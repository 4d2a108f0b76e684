"""Gathers the slot, serial number, part number and firmware of each GPU and NIC.

They are remembered for the whole boot, since a part that has failed no longer reports them.
"""

from collections.abc import Mapping
from functools import cache, partial

from preflight.checks.ainic.probe import Ainic
from preflight.checks.gpu.probe import GpuHealth
from preflight.checks.gpu.readings import Gpu, Gpus
from preflight.checks.pcie.fru_probe import read_slot, read_slot_names, read_vpd
from preflight.checks.rdma.probe import Nic, Rdma
from preflight.machine import Machine
from preflight.machine.deadlines import Probe
from preflight.machine.missing_readings import known
from preflight.model.base_record import clip
from preflight.model.fru import Fru

VPD_SECONDS = 2.0  # for all cards together


def probe_frus(
    machine: Machine,
    gpus: Gpus | None,
    health: GpuHealth | None,
    rdma: Rdma | None,
    ainics: list[Ainic] | None,
    is_virtual: bool,
    last: Mapping[str, Fru],
) -> dict[str, Fru]:
    """Return every part of this boot by its PCI address, including those in `last` that are gone.

    A slot and a card's VPD are read only when the part is first seen, and for a snapshot.
    """
    nics = {nic.address: _nic_fru(nic, ainics) for nic in rdma.nics if nic.address} if rdma else {}
    frus = {gpu.address: _gpu_fru(gpu, health) for gpu in (gpus.devices if gpus else [])} | nics
    same = {pci: last[pci] for pci in frus if pci in last and not _differs(frus[pci], last[pci])}
    unread = [address for address in frus if address not in same or machine.is_recording]

    cards = [pci for pci in unread if pci in nics and not nics[pci].board_serial]
    vpds = [Probe(pci, partial(read_vpd, machine, pci), VPD_SECONDS) for pci in cards]
    if machine.runs_commands:
        machine.probe_state.watchdog.run(*vpds)
    for vpd in vpds:
        frus[vpd.subject] = frus[vpd.subject].or_else(known(vpd.result) or Fru())

    frus |= {address: frus[address].or_else(fru) for address, fru in same.items()}
    slot_names = cache(partial(read_slot_names, machine))
    for address in () if is_virtual else unread:  # a hypervisor makes its slots up
        if not frus[address].slot:
            slot = read_slot(machine, address, slot_names())
            frus[address] = frus[address].with_changes(slot=slot)
    return {**last, **frus}


def _gpu_fru(gpu: Gpu, health: GpuHealth | None) -> Fru:
    vitals = known(health.vitals.get(gpu.address)) if health else None
    fru = vitals.fru.with_changes(serial=vitals.serial) if vitals else Fru()
    # A card has a number among its linked peers too, but that is no position.
    has_position = gpu.spec.on_board and not gpu.is_virtual
    return fru.with_changes(kind="gpu", name=gpu.model, slot=fru.slot if has_position else None)


def _nic_fru(nic: Nic, ainics: list[Ainic] | None) -> Fru:
    card = next((known(card.nicctl) for card in ainics or () if card.address == nic.address), None)
    firmware = clip(known(nic.firmware) or "") or None
    fru = Fru(kind="nic", name=clip(nic.name), serial=nic.serial, firmware=firmware)
    return fru.or_else(card.fru) if card else fru


def _differs(now: Fru, before: Fru) -> bool:
    """Return whether another part has taken the place of the one before."""
    pairs = (now.serial, before.serial), (now.board_serial, before.board_serial)
    return any(new and old and new != old for new, old in pairs)
