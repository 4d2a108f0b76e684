"""Finds which of a job's nodes is slowing it, from what they reported while it ran."""
