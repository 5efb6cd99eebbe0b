"""`sshlaunch gpus`: every GPU of the cluster, and who is on it."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from sshlaunch.cli.options import HOST_OPTIONS, SSH_OPTIONS, with_options
from sshlaunch.cli.render.gpus import (
    describe_gpu,
    each_gpu,
    print_gpus,
)


@with_options(*HOST_OPTIONS, *SSH_OPTIONS)
def gpus(
    options: dict[str, object],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show every GPU of the hosts, and who is using it."""
    import asyncio

    from sshlaunch.coordinator.prepare.reserve import take_census
    from sshlaunch.hosts.node import combine
    from sshlaunch.spec.build import build_hosts, build_viewer_spec
    from sshlaunch.wire.errors import LaunchError

    build_hosts(options)  # check the hosts first: these errors do not mention a command
    spec = build_viewer_spec(options)
    answers = list(zip(spec.hosts, asyncio.run(take_census(spec)), strict=True))
    seen = [(host, one) for host, one in answers if not isinstance(one, LaunchError)]
    failures = [(host.host, one) for host, one in answers if isinstance(one, LaunchError)]
    if as_json:
        print(json.dumps([describe_gpu(*each) for each in each_gpu(seen)], indent=2))
    elif seen:
        print_gpus(seen)
    if failures:
        error = combine(failures, "cannot see the GPUs of every host" if failures[1:] else "")
        error.hint = error.hint and error.hint.replace(", or use --gpu none", "")
        raise error
