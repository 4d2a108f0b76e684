"""Reads and checks the host: memory, CPUs, kernel settings and file systems."""
