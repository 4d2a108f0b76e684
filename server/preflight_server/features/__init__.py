"""The server's features: one module for each question or resource, with its REST routes.

A module's `router` is found and served without being listed anywhere. Pages call the same functions
as the routes do. A route's docstring is its description in `/docs`.
"""
