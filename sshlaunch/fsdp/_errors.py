"""These errors appear in a training script's traceback, so their text includes the hint."""

from __future__ import annotations

from sshlaunch.wire.errors import InputError, LaunchError


class _Hinted(LaunchError):
    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class PolicyError(_Hinted, InputError, ValueError):
    """A policy's arguments are wrong, or do not fit the model."""


class ExpertMismatch(_Hinted, RuntimeError):
    """Ranks disagree on which expert runs next. Every rank raises it, before any weight moves."""
