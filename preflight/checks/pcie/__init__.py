"""Reads the PCI bus, and checks the PCIe links to each GPU and NIC."""
