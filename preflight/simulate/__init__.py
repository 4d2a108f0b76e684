"""Simulated nodes for tests, benchmarks and the demo. No production path imports this."""
