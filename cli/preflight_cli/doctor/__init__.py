"""`preflight doctor`: checks an installation without changing it, and names each fix."""
