"""The data that all packages share: reports, API shapes, settings, profiles, host lists and units.

Field names are stored in databases and sent as JSON, so they cannot be renamed. The docstrings and
field descriptions of API shapes are published in /openapi.json.
"""
