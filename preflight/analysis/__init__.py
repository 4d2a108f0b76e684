"""Draws conclusions from measurements. Nothing here reads a machine, a network or a database."""
