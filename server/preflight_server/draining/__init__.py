"""Applies the drain decisions: stores them, gives Slurm its orders, and lists the drains."""
