# STUB preflight/checks/pcie/probe.py
# ruff: noqa
import importlib, sys
from preflight.checks.pcie.probe import ADDRESS as ADDRESS
from preflight.checks.pcie.probe import PCI_DEVICES as PCI_DEVICES
from preflight.checks.pcie.probe import PciBus as PciBus
from preflight.checks.pcie.probe import PciFunction as PciFunction
from preflight.checks.pcie.probe import _parse_id as _parse_id
from preflight.checks.pcie.probe import probe_pci as probe_pci
from preflight.checks.pcie.probe import read_driver_name as read_driver_name
from preflight.checks.pcie.probe import read_numa_node as read_numa_node
from preflight.checks.pcie.probe import read_pci_ancestry as read_pci_ancestry

sys.modules[__name__] = importlib.import_module("preflight.checks.pcie.probe")
