"""Reads a node and checks it. Each subject has a folder with its probe and its checks."""
