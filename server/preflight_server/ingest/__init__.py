"""Applies everything that changes a node's state: reports, fabric runs and operator actions.

Each of them ends by calling `update_status`.
"""
