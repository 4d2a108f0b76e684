"""Loads profiles, which say what a node should have, and learns them from a good node."""
