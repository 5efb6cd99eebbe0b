"""Readers of the files that users type."""
