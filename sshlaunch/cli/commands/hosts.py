"""`sshlaunch hosts`: show how the host list was read."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from sshlaunch.cli.options import HOST_OPTIONS, with_options
from sshlaunch.cli.render.tables import print_table

if TYPE_CHECKING:
    from sshlaunch.spec.model import Host


@with_options(*HOST_OPTIONS)
def hosts(
    options: dict[str, object],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how the host list is read, without connecting."""
    from sshlaunch.notice import Notice
    from sshlaunch.output.terminal import Outlet
    from sshlaunch.spec.build import build_hosts
    from sshlaunch.spec.options.slips import about_hosts

    listed = build_hosts(options)
    for one in about_hosts(listed):
        Outlet(2).tell(Notice("warning", f"a job would be refused: {one.text}", one.hint))
    if as_json:
        print(json.dumps([_describe(host) for host in listed], indent=2))
    else:
        _print_table(listed)


def _describe(host: Host) -> dict[str, object]:
    return {
        "host": host.host,
        "user": host.user,
        "port": host.port,
        "slots": host.slots,
        "slots_from_repeats": host.slots_from_repeats,
        "addr": host.addr,
        "gpus": host.gpus,
        "python": host.python,
        "workdir": host.workdir,
        "setup": host.setup,
        "sync_root": host.sync_root,
        "env": list(host.env),  # names only
    }


def _cells(host: Host) -> dict[str, str]:
    from sshlaunch.spec.ranges import fold_numbers

    gpus = fold_numbers(host.gpus or ())
    return {
        "host": host.host,
        "slots": f"{host.slots or 'auto'}{'*' if host.slots_from_repeats else ''}",
        "user": host.user or "",
        "port": str(host.port or ""),
        "addr": host.addr or "",
        "gpus": f"GPU {gpus} only" if gpus.isdigit() else gpus,
        "python": host.python or "",
        "workdir": host.workdir or "",
        "setup": host.setup or "",
        "sync root": host.sync_root or "",
        "env": " ".join(host.env),
        "alias and groups": " ".join(host.aliases),
    }


def _print_table(listed: tuple[Host, ...]) -> None:
    print_table([{name.upper(): cell for name, cell in _cells(host).items()} for host in listed])
    print(_summary(listed))


def _summary(listed: tuple[Host, ...]) -> str:
    from sshlaunch.notice import count

    lines = [count(len(listed), "host")]
    if all(host.slots for host in listed):
        lines[0] += ", " + count(sum(host.slots or 0 for host in listed), "slot")
    else:
        lines.append("auto: one rank per free GPU, or one on a host without GPUs")
    if any(host.slots_from_repeats for host in listed):
        lines.append(
            "*: the host is listed this often; if it has fewer GPUs, it gets one rank for each"
        )
    return "\n".join(lines)
