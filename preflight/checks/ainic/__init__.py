"""Probes and checks for AMD Pensando AI NICs (Pollara)."""
