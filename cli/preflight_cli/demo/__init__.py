"""The simulated fleet that `preflight demo` serves through the real server and dashboard."""
