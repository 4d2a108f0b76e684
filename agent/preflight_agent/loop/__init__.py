"""The agent's main loop: runs the checks on a schedule, and tests GPUs while they are idle."""
