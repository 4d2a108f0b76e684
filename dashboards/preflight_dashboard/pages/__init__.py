"""One module for each page. They lay out what the server's features answer, and decide nothing.

A module's `router` and `NAVIGATION` are found without being listed anywhere.
"""
