"""Finds hardware faults in the kernel log: rules match its records, and matches become events."""
