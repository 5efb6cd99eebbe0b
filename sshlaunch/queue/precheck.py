"""The checks that `submit` runs at once, while the user is still there to fix a problem."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import replace

from sshlaunch.coordinator.prepare.steps import prepare
from sshlaunch.coordinator.prepare.survey import refuse_without_torch
from sshlaunch.coordinator.prepare.waiting import Waiting
from sshlaunch.hosts.dialers import dialer_for_launch, plain_dialer
from sshlaunch.hosts.discovery import discover
from sshlaunch.hosts.node import Context
from sshlaunch.hosts.session import allow_descriptors
from sshlaunch.jobs.local import check_before_launch
from sshlaunch.jobs.record import new_job_id
from sshlaunch.notice import Notice, Say
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.ssh import caller
from sshlaunch.wire.errors import LoginRefused, Refused

OWN_KEY = "give this machine a key of its own, or let an ssh-agent here hold one"


async def precheck(spec: JobSpec, say: Say) -> JobSpec:
    """Do a dry run as if the hosts were empty. Raise an error if the job is sure to fail.

    Return the job with its exact versions, and the variables that only the nodes' scripts mention.
    """
    check_before_launch(spec)
    allow_descriptors(len(spec.hosts))
    _check_script(spec)
    spec = as_checked(spec)
    context = Context(spec, dialer_for_launch(spec), epoch=[0, ""])
    try:
        async with prepare(context, new_job_id(), 0, say, waiting=Waiting("check")) as prepared:
            await asyncio.gather(*(node.leave() for node in prepared.nodes))
    finally:
        await context.dialer.close()
    if not (spec.has_setup or spec.deps or spec.after):  # these may install torch
        for member in prepared.members:
            refuse_without_torch(spec, member.facts, f"{member.host.host}: ")
    if context.dialer.has_asked_for_secret() and (hosts := await _locked_out(spec, os.environ)):
        raise Refused(
            f"logging in to {hosts} needs a password, a passphrase or a code. The queue logs in"
            " again for each job and cannot ask you, so the job would never start",
            f"{OWN_KEY}; or keep a ControlMaster of ssh open",
        )
    without_agent = {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}
    if _is_agent_forwarded() and await _locked_out(spec, without_agent):
        text = (
            "logging in needs your forwarded ssh-agent, which goes away when you log out. From"
            " then on no job starts, until you log in again and type a command of sshlaunch"
        )
        say(Notice("warning", text, OWN_KEY))
    return context.spec


def as_checked(spec: JobSpec) -> JobSpec:
    if spec.awaits_place:  # the folder of the --in job does not exist yet
        hosts = tuple(replace(host, workdir="~") for host in spec.hosts)
        spec = replace(spec, hosts=hosts, nnodes=1)
    return replace(spec, dry_run=True, detach=True)


def _check_script(spec: JobSpec) -> None:
    """With --sync, look for the script here, since the nodes have no copy yet."""
    script = spec.command.argv[0]
    is_sent = spec.sync and spec.command.kind in ("script", "bash") and script[0] not in "/~"
    if is_sent and not (spec.after or spec.has_setup):
        folder = os.path.join(spec.origin.folder, spec.hosts[0].workdir or spec.workdir or "")
        if not os.path.lexists(path := os.path.join(folder, script)):
            raise Refused(f"{path} does not exist", "check the script's name")


def _is_agent_forwarded() -> bool:
    path = os.environ.get("SSH_AUTH_SOCK")
    if not path or sys.platform != "linux":
        return bool(path and os.environ.get("SSH_CONNECTION"))
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.connect(path)
        pid = agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # pid is the first field
        with open(f"/proc/{pid}/comm") as name:
            return name.read().startswith(("sshd", "dropbear", "tailscaled"))
    return False


async def _locked_out(spec: JobSpec, env: Mapping[str, str]) -> str:
    """Name the hosts that refuse a login with no user there, unless the job can do without them."""
    before = caller.current.set(caller.Caller(env))
    dialer = plain_dialer(spec)
    dialer.stop_prompting()
    try:
        found = await discover(dialer, spec.hosts, spec.origin.pythons, spec.ssh.connect_timeout)
    finally:
        await dialer.close()
        caller.current.reset(before)
    hosts = [host for host, error in found.failures if isinstance(error, LoginRefused)]
    is_enough = len(spec.hosts) - len(hosts) >= (spec.nnodes or len(spec.hosts))
    return "" if is_enough else fold_names(hosts)
