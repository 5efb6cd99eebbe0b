"""What the commands that take a JOB do."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NoReturn

from sshlaunch.cli.keyboard import Keyboard
from sshlaunch.cli.screen import Screen, leave
from sshlaunch.errors import InputError, LaunchError, Unreachable
from sshlaunch.jobs.catalogue import find_job
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.record import Damaged
from sshlaunch.notice import Notice
from sshlaunch.output.printer import View
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import TaskOwner


def act(
    options: Mapping[str, object], job: str, action: Callable[[Handle], Awaitable[int]]
) -> NoReturn:
    async def find_and_act() -> int:
        handle = await find_job(job, options)
        try:
            return await action(handle)
        finally:
            _tell_warnings(handle)

    leave(asyncio.run(find_and_act()))


async def logs(
    handle: Handle, follow: bool, node: str | None, tail: int | None, timestamps: bool
) -> int:
    try:
        await handle.catch_up()
    except (Unreachable, Damaged) as error:
        Outlet(2).tell(Notice("warning", f"showing only what is stored here: {error.message}"))
        follow = follow and not isinstance(error, Damaged)
    _tell_warnings(handle)
    nodes = None if node is None else await _choose_nodes(handle, node)
    view = View(lambda chunk: nodes is None or chunk.node in nodes, timestamps, notices=False)
    history, reader = await handle.read_output(tail, view.wanted, follow)
    screen = Screen(view)
    screen.on_closed = lambda: leave(128 + signal.SIGPIPE)
    if follow:
        screen.follow(history, reader)
        await handle.wait(for_output=True)
    else:
        screen.show(history)
    await screen.finish([])
    return 0


async def attach(handle: Handle, timestamps: bool, ports: Sequence[tuple[int, int]]) -> int:
    # A foreground job's own terminal answers its debuggers.
    stored = await handle.load()
    detached = stored.manifest.spec["detach"]
    if stored.outcome:
        await handle.catch_up()
    screen = Screen(View(timestamps=timestamps, interactive=detached))
    screen.on_closed = lambda: leave(128 + signal.SIGPIPE)
    waiting = asyncio.ensure_future(handle.wait(for_output=True))
    forwarding = TaskOwner(waiting.cancel)
    if ports and not stored.outcome:
        from sshlaunch.jobs.forward import Ports, follow_first_node

        forwarding.start(follow_first_node(Ports(ports), handle, screen.tell))
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, waiting.cancel)
    Keyboard(handle, screen.printer)
    screen.follow(*await handle.read_output())
    await asyncio.wait([waiting])
    await forwarding.close()
    if waiting.cancelled():
        text = f"the job is still running; `sshlaunch stop {handle.id}` stops it"
        await screen.abandon(Notice("info", text))
        return 128 + signal.SIGINT
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, screen.cut_short)
    await screen.finish(waiting.result().report)
    return waiting.result().exit_code


async def wait(handle: Handle) -> int:
    outcome = await handle.wait()
    _tell_warnings(handle)
    _tell(outcome.report)
    return outcome.exit_code


async def stop(handle: Handle) -> int:
    try:
        ended = (await handle.load()).outcome
    except Damaged as damage:
        ended = None
        if handle.left_nothing:
            _tell(
                [
                    Notice("warning", damage.message),
                    Notice("info", f"job {handle.id} is not running"),
                ]
            )
            return 0
    if ended and not (ended.unreached or ended.survivors):
        _tell([Notice("info", f"job {handle.id} had already ended: {ended.state}")])
        return 0
    hurrying = TaskOwner()

    def hurry() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, leave, 128 + signal.SIGINT)
        _tell([Notice("info", "killing the job")])
        hurrying.start(handle.stop(hurry=True))

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, hurry)
    outcome = await handle.stop()
    await hurrying.close()
    _tell_warnings(handle)
    _tell(outcome.report)
    if outcome.unreached:
        raise Unreachable(
            f"could not reach {fold_names(outcome.unreached)}; the job may live on there"
        )
    if outcome.survivors:
        raise LaunchError("some processes of the job could not be killed")
    return 0


async def stacks(handle: Handle) -> int:
    Outlet(1).write([os.fsencode(await handle.stacks() + "\n")])
    return 0


def _tell(notices: Sequence[Notice]) -> None:
    for notice in notices:
        Outlet(2).tell(notice)


def _tell_warnings(handle: Handle) -> None:
    _tell(handle.warnings)
    handle.warnings.clear()


async def _choose_nodes(handle: Handle, wanted: str) -> set[int] | None:
    plan = (await handle.load()).manifest.plan
    if plan is None:
        return None
    ranks = {node.rank for node in plan.nodes if wanted in (node.host, str(node.rank))}
    if not ranks:
        hosts = fold_names(node.host for node in plan.nodes)
        hint = f"give a node rank from 0 to {len(plan.nodes) - 1}, or one of {hosts}"
        raise InputError(f"--node: the job has no node {wanted}", hint)
    return ranks
