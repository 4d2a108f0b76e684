"""Reads and checks the versions of software and firmware."""
