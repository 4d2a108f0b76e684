"""One module for each question: its request model, and the shape of its answer.

The route, the page and the command all build the same request, so its limits are stated once.
"""
