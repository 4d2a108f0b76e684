"""One module for each question or resource, with its functions and its REST routes.

A module's `router` is found and served without being listed anywhere. Pages call the same
functions as the routes do.
"""
