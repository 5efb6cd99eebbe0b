"""Logging in with asyncssh."""
