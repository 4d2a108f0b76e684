"""`preflight burn-in`: runs long tests on drained nodes, in a reservation that keeps jobs off."""
