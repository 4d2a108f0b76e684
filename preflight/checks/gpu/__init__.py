"""Finds, reads and checks GPUs. What differs between vendors is in `vendors/`."""
