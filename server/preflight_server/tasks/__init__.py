"""What the leading process does unasked. `chores` lists it."""
