"""Finds hardware faults in the kernel log.

The log is parsed into records, rules match their messages, and matches are merged into events,
which the checks evaluate.
"""
