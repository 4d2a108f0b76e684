"""Applies drain decisions: stores them, carries them out in the scheduler, and lists them."""
