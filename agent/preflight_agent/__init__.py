"""The agent that runs on every node.

`loop` checks and tests the node, `reporting` sends the results to the server, and `hooks` answers
Slurm's prolog and epilog.
"""
