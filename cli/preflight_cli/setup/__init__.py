"""Installs the server, or a node's agent and hooks, for `preflight setup`."""
