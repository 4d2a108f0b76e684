"""The HTTP layer: the listener, and all that a request passes through before its route."""
