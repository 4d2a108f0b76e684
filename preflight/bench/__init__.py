"""Benchmarks within one node. They run in worker processes, so this one never imports torch."""
