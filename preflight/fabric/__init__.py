"""`preflight fabric`: times all-reduces between nodes, to find a slow NIC, node or switch.

The launcher starts one task on each node (`startup`, `session`). One node leads (`leader`), and
another takes over if it fails. The leader sends tasks (`dispatch`, `messages`) through a TCPStore
(`control_channel`), and every node runs them in its workers (`worker_pool`).
"""
