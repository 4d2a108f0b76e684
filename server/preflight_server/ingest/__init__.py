"""What changes a node's state: reports, fabric runs and operators. Each ends in `review`."""
