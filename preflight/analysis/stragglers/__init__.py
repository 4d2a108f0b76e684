"""Probes read and never judge. Each file turns one subject into typed facts."""
