"""Sends the agent's reports to the server, keeps them while it is down, and applies its replies."""
