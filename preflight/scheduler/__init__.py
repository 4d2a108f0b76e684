"""Reads and changes nodes and jobs in the cluster's scheduler.

`protocol` says what a scheduler does, and `factory` returns the one for the settings. Each
scheduler has a folder, which nothing outside this package imports.
"""
