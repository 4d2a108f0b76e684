"""Evaluates a delivery, by the rules in docs/reference/jobs.md."""
