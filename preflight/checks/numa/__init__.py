"""Reads and checks the NUMA layout."""
