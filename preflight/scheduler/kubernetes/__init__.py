"""Kubernetes as a scheduler. Only the server loads this, and it needs the extra `kubernetes`."""
