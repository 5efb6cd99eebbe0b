"""Collects what `top` shows."""
