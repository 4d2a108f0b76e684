"""Runs across nodes: `preflight fabric` (`rounds`, `baseline`) and `preflight verify` (`verify`).

The launcher starts one task on each node (`startup`, `node_session`). One node leads (`leader`),
and another takes over if it fails. The leader sends tasks (`dispatch`, `messages`) through a
TCPStore (`control_channel`), and every node runs them (`worker_pool`, `node_tests`).
"""
