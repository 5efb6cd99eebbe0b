"""Chooses the dialer for a spec. Each kind is loaded only when it is needed."""

from __future__ import annotations

from sshlaunch.spec.model import JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.ssh.pipe import BaseDialer


def dialer_for_launch(spec: JobSpec) -> Dialer:
    """Make a dialer that may use the connections that --warm keeps."""
    if spec.warm and not spec.dry_run:
        from sshlaunch.warm.client.dialer import KeptDialer

        return KeptDialer(spec, lambda: _cold_dialer(spec))
    return _cold_dialer(spec)


def plain_dialer(spec: JobSpec) -> BaseDialer:
    """Make a dialer that logs in anew. For --local, it starts processes with no SSH at all."""
    if spec.local:
        from sshlaunch.ssh.local import LocalDialer

        return LocalDialer()
    from sshlaunch.ssh.dialer import make_dialer

    return make_dialer(spec.ssh)


def _cold_dialer(spec: JobSpec) -> BaseDialer:
    if spec.local:
        from sshlaunch.ssh.asyncssh.embedded import EmbeddedDialer

        return EmbeddedDialer()
    return plain_dialer(spec)
