"""HTTP plumbing: the listener, and what a request passes on its way to a route."""
