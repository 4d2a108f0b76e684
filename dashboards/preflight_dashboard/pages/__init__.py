"""The pages, by section of the navigation. They lay out the server's answers and decide nothing.

A module's `router` is found and served without being listed anywhere.
"""
