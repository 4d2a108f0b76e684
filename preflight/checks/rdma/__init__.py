"""Probes and checks for RDMA networks: RoCE, InfiniBand and Slingshot."""
