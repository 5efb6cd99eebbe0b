"""Logging in with the system's ssh."""
