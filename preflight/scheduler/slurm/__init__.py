"""Implements the scheduler protocols with Slurm's commands and files."""
