"""Reaching the agents: starting them, talking to them, and finding them again."""
