"""Evaluates a delivery of nodes for acceptance, by the rules in docs/reference/jobs.md."""
