"""Reads benchmark results that other tools wrote: logs, reports, JSON and CSV."""
