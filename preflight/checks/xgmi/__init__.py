"""Checks the XGMI links between AMD GPUs. The GPU probe reads them."""
