"""One module for each command, or for a few that belong together, with what it prints.

`preflight_cli.command_registry` finds them, and imports only the one that is run.
"""
