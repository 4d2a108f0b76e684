"""Reads and changes nodes and jobs in the scheduler, which is Slurm."""
